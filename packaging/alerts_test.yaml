# For `promtool test rules`. In each case node a is unwell and node b is not.
rule_files: [../deploy/chart/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'ipam_gc_capacity_addresses{instance="a",network="n",range_set="0"}', values: 253+0x90}
      - {series: 'ipam_gc_capacity_addresses{instance="b",network="n",range_set="0"}', values: 253+0x90}
      - {series: 'ipam_gc_addresses{instance="a",network="n",range_set="0",state="free"}', values: 25+0x90}
      - {series: 'ipam_gc_addresses{instance="b",network="n",range_set="0",state="free"}', values: 26+0x90}
      - {series: 'ipam_gc_addresses{instance="b",network="n",range_set="0",state="cooling"}', values: 0+0x90}
      - {series: 'ipam_gc_conflicts{instance="a",network="n"}', values: 1+0x90}
      - {series: 'ipam_gc_conflicts{instance="b",network="n"}', values: 0 0 1 0+0x87}
      - {series: 'ipam_gc_orphans{instance="a",network="n"}', values: 2+0x30 0 2+0x58}
      - {series: 'ipam_gc_orphans{instance="b",network="n"}', values: 2+0x20 0+0x69}
      - {series: 'ipam_gc_last_success_timestamp_seconds{instance="a"}', values: 0+0x90}
      - {series: 'ipam_gc_last_success_timestamp_seconds{instance="b"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: IPAMRangeNearlyFull, eval_time: 9m, exp_alerts: []}
      - alertname: IPAMRangeNearlyFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: n, range_set: "0"}
            exp_annotations: {summary: Less than 10% of range set 0 of n is free on a. Run ipam-gc status there.}
      - alertname: IPAMAddressConflict
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, network: n}
            exp_annotations: {summary: An address of n has two users on a. Run ipam-gc list there.}
      - {alertname: IPAMLastingOrphans, eval_time: 59m, exp_alerts: []}
      - alertname: IPAMLastingOrphans
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: n}
            exp_annotations: {summary: Forgotten sandboxes hold addresses of n on a. Run ipam-gc --teardown-orphans there.}
      - {alertname: IPAMCollectorStopped, eval_time: 19m, exp_alerts: []}
      - alertname: IPAMCollectorStopped
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "ipam-gc has not succeeded for 15 minutes on a. See journalctl -u ipam-gc there, or the agent's log."}
  - interval: 1m
    input_series:
      - {series: 'ipam_gc_refused_adds_total{instance="a",network="n",cause="cooling"}', values: 0+0x20 3+0x220}
      - {series: 'ipam_gc_refused_adds_total{instance="b",network="n",cause="repeated"}', values: 0+1x240}
      - {series: 'ipam_gc_lost_dels_total{instance="a",network="n"}', values: 0+0x30 1+0x59 2+0x59 3+0x89}
      - {series: 'ipam_gc_lost_dels_total{instance="b",network="n"}', values: 0+0x90 100+0x149}
      - {series: 'ipam_gc_plugin_drift{instance="a"}', values: 0+0x240}
      - {series: 'ipam_gc_plugin_drift{instance="b"}', values: 0+0x240}
      - {series: 'ipam_gc_plugin_drift{instance="c"}', values: 0+0x100 1+0x139}
      - {series: 'ipam_gc_plugin_last_drift_timestamp_seconds{instance="a"}', values: 0+0x9 600+0x230}
      - {series: 'ipam_gc_plugin_last_drift_timestamp_seconds{instance="b"}', values: 0+0x240}
    alert_rule_test:
      - {alertname: IPAMAddsRefused, eval_time: 20m, exp_alerts: []}
      - alertname: IPAMAddsRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: n}
            exp_annotations: {summary: Pods were refused an address of n on a. Run ipam-gc status there.}
      - {alertname: IPAMAddsRefused, eval_time: 40m, exp_alerts: []}
      - {alertname: IPAMKeepsLosingDELs, eval_time: 120m, exp_alerts: []}
      - alertname: IPAMKeepsLosingDELs
        eval_time: 180m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: n}
            exp_annotations: {summary: DELs of n keep being lost on a. Run ipam-gc history --since 3h there.}
      - alertname: IPAMPluginDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Something put stock host-local back on a. Run ipam-gc plugin status there.}
      - alertname: IPAMPluginDrift
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: warning, instance: c}
            exp_annotations: {summary: Something put stock host-local back on c. Run ipam-gc plugin status there.}
