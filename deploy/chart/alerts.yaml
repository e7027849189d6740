groups:
  - name: ipam-local
    rules:
      - alert: IPAMRangeNearlyFull
        expr: ipam_gc_addresses{state="free"} / ignoring(state) ipam_gc_capacity_addresses < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Less than 10% of range set {{ $labels.range_set }} of {{ $labels.network }} is free on {{ $labels.instance }}. Run ipam-gc status there."
      - alert: IPAMAddressConflict
        expr: ipam_gc_conflicts > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "An address of {{ $labels.network }} has two users on {{ $labels.instance }}. Run ipam-gc list there."
      - alert: IPAMLastingOrphans
        # A run that cannot ask the runtime counts none.
        expr: max_over_time(ipam_gc_orphans[5m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Forgotten sandboxes hold addresses of {{ $labels.network }} on {{ $labels.instance }}. Run ipam-gc --teardown-orphans there."
      - alert: IPAMCollectorStopped
        expr: time() - ipam_gc_last_success_timestamp_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "ipam-gc has not succeeded for 15 minutes on {{ $labels.instance }}. See journalctl -u ipam-gc there, or the agent's log."
      - alert: IPAMAddsRefused
        # A repeated ADD or a bad request is the caller's mistake, and keeps no other pod waiting.
        expr: sum without (cause) (increase(ipam_gc_refused_adds_total{cause=~"full|cooling|lock-timeout"}[10m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Pods were refused an address of {{ $labels.network }} on {{ $labels.instance }}. Run ipam-gc status there."
      - alert: IPAMKeepsLosingDELs
        # One reboot loses many at once, so it takes losses in each of three hours.
        expr: >-
          increase(ipam_gc_lost_dels_total[1h]) > 0
          and increase(ipam_gc_lost_dels_total[1h] offset 1h) > 0
          and increase(ipam_gc_lost_dels_total[1h] offset 2h) > 0
        labels: {severity: warning}
        annotations:
          summary: "DELs of {{ $labels.network }} keep being lost on {{ $labels.instance }}. Run ipam-gc history --since 3h there."
      - alert: IPAMPluginDrift
        # The agent mends it within a run, so the second part tells of drift that is over.
        expr: ipam_gc_plugin_drift > 0 or time() - (ipam_gc_plugin_last_drift_timestamp_seconds > 0) < 1800
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Something put stock host-local back on {{ $labels.instance }}. Run ipam-gc plugin status there."
