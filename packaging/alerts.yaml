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
          summary: "ipam-gc has not succeeded for 15 minutes on {{ $labels.instance }}. See journalctl -u ipam-gc there."
