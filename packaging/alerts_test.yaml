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
      - {series: 'ipam_gc_capacity_addresses{instance="b",network="pinned",range_set="0"}', values: 1+0x90}
      - {series: 'ipam_gc_addresses{instance="b",network="pinned",range_set="0",state="free"}', values: 0+0x90}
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
            exp_annotations:
              summary: Less than 10% of range set 0 of n is free on a. Run ipam-gc status there.
              description: "Run: kubectl ipam check --node a"
      - alertname: IPAMAddressConflict
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, network: n}
            exp_annotations:
              summary: An address of n has two users on a. Run ipam-gc list there.
              description: "Run: kubectl ipam check --node a"
      - {alertname: IPAMLastingOrphans, eval_time: 59m, exp_alerts: []}
      - alertname: IPAMLastingOrphans
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: n}
            exp_annotations:
              summary: Forgotten sandboxes hold addresses of n on a. Run ipam-gc --teardown-orphans there.
              description: "Run: kubectl ipam status --node a\nAn admin removes them with: kubectl ipam collect --teardown-orphans --node a"
      - {alertname: IPAMCollectorStopped, eval_time: 19m, exp_alerts: []}
      - alertname: IPAMCollectorStopped
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "ipam-gc has not succeeded for 15 minutes on a. See journalctl -u ipam-gc there, or the agent's log."
              description: "Run: kubectl ipam check --node a"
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
            exp_annotations:
              summary: Pods were refused an address of n on a. Run ipam-gc status there.
              description: "Run: kubectl ipam check --node a"
      - {alertname: IPAMAddsRefused, eval_time: 40m, exp_alerts: []}
      - {alertname: IPAMKeepsLosingDELs, eval_time: 120m, exp_alerts: []}
      - alertname: IPAMKeepsLosingDELs
        eval_time: 180m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: n}
            exp_annotations:
              summary: DELs of n keep being lost on a. Run ipam-gc history --since 3h there.
              description: "Run: kubectl ipam check --node a\nAn admin sees whose with: kubectl ipam history --since 3h --node a"
      - alertname: IPAMPluginDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Something put host-local back on a. Run ipam-gc plugin status there.
              description: "Run: kubectl ipam check --node a"
      - alertname: IPAMPluginDrift
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: warning, instance: c}
            exp_annotations:
              summary: Something put host-local back on c. Run ipam-gc plugin status there.
              description: "Run: kubectl ipam check --node c"
  - interval: 1m
    input_series:
      - {series: 'ipam_gc_reservations{instance="a",network="n",verdict="leaked"}', values: 3+0x90}
      - {series: 'ipam_gc_reservations{instance="b",network="n",verdict="leaked"}', values: 3+0x20 0+0x69}
      - {series: 'ipam_gc_defaults_file_broken{instance="a"}', values: 1+0x90}
      - {series: 'ipam_gc_defaults_file_broken{instance="b"}', values: 0+0x90}
      - {series: 'ipam_monitor_info', values: 1+0x60}
      - {series: 'ipam_monitor_agent_up{node="a"}', values: 0+0x60}
      - {series: 'ipam_monitor_agent_up{node="b"}', values: 1+0x60}
      - {series: 'ipam_monitor_pod_address_pressure{node="a"}', values: 1+0x60}
      - {series: 'ipam_monitor_pod_address_pressure{node="b"}', values: 0+0x60}
      - {series: 'ipam_monitor_range_overlap{node="a"}', values: 1+0x60}
      - {series: 'ipam_monitor_range_overlap{node="b"}', values: 0+0x60}
      - {series: 'ipam_controller_waiting_nodes', values: 0+0x20 1+0x69}
      - {series: 'ipam_controller_overlapping_nodes', values: 0+0x20 2+0x69}
      - {series: 'ipam_controller_pool_nodes{pool="a"}', values: 90+0x90}
      - {series: 'ipam_controller_pool_nodes_left{pool="a"}', values: 10+0x90}
      - {series: 'ipam_controller_pool_has_fallback{pool="a"}', values: 0+0x90}
      - {series: 'ipam_controller_pool_nodes{pool="full"}', values: 90+0x90}
      - {series: 'ipam_controller_pool_nodes_left{pool="full"}', values: 0+0x90}
      - {series: 'ipam_controller_pool_has_fallback{pool="full"}', values: 1+0x90}
      - {series: 'ipam_controller_pool_nodes{pool="b"}', values: 80+0x90}
      - {series: 'ipam_controller_pool_nodes_left{pool="b"}', values: 20+0x90}
    alert_rule_test:
      - {alertname: IPAMLeaksPileUp, eval_time: 29m, exp_alerts: []}
      - alertname: IPAMLeaksPileUp
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, network: n, verdict: leaked}
            exp_annotations:
              summary: "Nothing frees the leaked addresses of n on a."
              description: "Run: kubectl ipam status --node a\nAn admin frees them by setting the chart's mode to collect."
      - {alertname: IPAMDefaultsIgnored, eval_time: 9m, exp_alerts: []}
      - alertname: IPAMDefaultsIgnored
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "The defaults file on a is broken, so the plugin ignores it."
              description: "Run: kubectl ipam check --node a"
      - {alertname: IPAMNodeFull, eval_time: 30s, exp_alerts: []}
      - alertname: IPAMNodeFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations:
              summary: "a has no address for a new pod."
              description: "Run: kubectl ipam check --node a"
      - alertname: IPAMRangesOverlap
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations:
              summary: "a and another node hand out the same addresses."
              description: "Run: kubectl ipam check"
      - {alertname: IPAMAgentGone, eval_time: 9m, exp_alerts: []}
      - alertname: IPAMAgentGone
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: "The agent on a does not answer."
              description: "Run: kubectl get ipamnode -o wide a"
      - {alertname: IPAMMonitorGone, eval_time: 60m, exp_alerts: []}
      - alertname: IPAMMonitorGone
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No monitor hears from the agents, so the IPAMNodes and taints are out of date."
              description: "Run: kubectl ipam check"
      - {alertname: IPAMNodesWaiting, eval_time: 20m, exp_alerts: []}
      - alertname: IPAMNodesWaiting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Nodes are waiting for pod CIDRs, and can start no pod."
              description: "Run: kubectl get nodes -o custom-columns=NODE:.metadata.name,CIDRS:.spec.podCIDRs\nAn admin sees why with: kubectl get events -n default --field-selector reportingComponent=ipam-controller,type=Warning"
      - {alertname: IPAMNodesOverlap, eval_time: 20m, exp_alerts: []}
      - alertname: IPAMNodesOverlap
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Nodes have pod CIDRs that overlap."
              description: "Run: kubectl get nodes -o custom-columns=NODE:.metadata.name,CIDRS:.spec.podCIDRs"
      - {alertname: IPAMPoolNearlyFull, eval_time: 9m, exp_alerts: []}
      - alertname: IPAMPoolNearlyFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, pool: a}
            exp_annotations:
              summary: "Less than 15% of pool a is left for new Nodes."
              description: "Run: kubectl get nodes -o custom-columns=NODE:.metadata.name,CIDRS:.spec.podCIDRs\nAn admin adds a pool after it, for the same Nodes, to the chart's controller.pools."
