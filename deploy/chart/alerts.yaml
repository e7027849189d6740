groups:
  - name: ipam-local
    rules:
      - alert: IPAMRangeNearlyFull
        # A network of one address is meant to be full.
        expr: ipam_gc_addresses{state="free"} / ignoring(state) (ipam_gc_capacity_addresses > 1) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Less than 10% of range set {{ $labels.range_set }} of {{ $labels.network }} is free on {{ $labels.instance }}. Run ipam-gc status there."
          description: "Run: kubectl ipam check --node {{ $labels.instance }}"
      - alert: IPAMAddressConflict
        expr: ipam_gc_conflicts > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "An address of {{ $labels.network }} has two users on {{ $labels.instance }}. Run ipam-gc list there."
          description: "Run: kubectl ipam check --node {{ $labels.instance }}"
      - alert: IPAMLastingOrphans
        # A run that cannot ask the runtime counts none.
        expr: max_over_time(ipam_gc_orphans[5m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Forgotten sandboxes hold addresses of {{ $labels.network }} on {{ $labels.instance }}. Run ipam-gc --teardown-orphans there."
          description: "Run: kubectl ipam status --node {{ $labels.instance }}\nAn admin removes them with: kubectl ipam collect --teardown-orphans --node {{ $labels.instance }}"
      - alert: IPAMCollectorStopped
        expr: time() - ipam_gc_last_success_timestamp_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "ipam-gc has not succeeded for 15 minutes on {{ $labels.instance }}. See journalctl -u ipam-gc there, or the agent's log."
          description: "Run: kubectl ipam check --node {{ $labels.instance }}"
      - alert: IPAMAddsRefused
        # A repeated ADD or a bad request is the caller's mistake, and keeps no other pod waiting.
        expr: sum without (cause) (increase(ipam_gc_refused_adds_total{cause=~"full|cooling|lock-timeout|no-lease"}[10m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Pods were refused an address of {{ $labels.network }} on {{ $labels.instance }}. Run ipam-gc status there."
          description: "Run: kubectl ipam check --node {{ $labels.instance }}"
      - alert: IPAMKeepsLosingDELs
        # One reboot loses many at once, so it takes losses in each of three hours.
        expr: >-
          increase(ipam_gc_lost_dels_total[1h]) > 0
          and increase(ipam_gc_lost_dels_total[1h] offset 1h) > 0
          and increase(ipam_gc_lost_dels_total[1h] offset 2h) > 0
        labels: {severity: warning}
        annotations:
          summary: "DELs of {{ $labels.network }} keep being lost on {{ $labels.instance }}. Run ipam-gc history --since 3h there."
          description: "Run: kubectl ipam check --node {{ $labels.instance }}\nAn admin sees whose with: kubectl ipam history --since 3h --node {{ $labels.instance }}"
      - alert: IPAMPluginDrift
        # The agent mends it within a run, so the second part tells of drift that is over.
        expr: ipam_gc_plugin_drift > 0 or time() - (ipam_gc_plugin_last_drift_timestamp_seconds > 0) < 1800
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Something put host-local back on {{ $labels.instance }}. Run ipam-gc plugin status there."
          description: "Run: kubectl ipam check --node {{ $labels.instance }}"
      - alert: IPAMLeaksPileUp
        # A collector frees each leak within a run, so these are on a node that only observes.
        expr: ipam_gc_reservations{verdict="leaked"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Nothing frees the leaked addresses of {{ $labels.network }} on {{ $labels.instance }}."
          description: "Run: kubectl ipam status --node {{ $labels.instance }}\nAn admin frees them by setting the chart's mode to collect."
      - alert: IPAMDefaultsIgnored
        expr: ipam_gc_defaults_file_broken > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The defaults file on {{ $labels.instance }} is broken, so the plugin ignores it."
          description: "Run: kubectl ipam check --node {{ $labels.instance }}"
      - alert: IPAMNodeFull
        expr: max by (node) (ipam_monitor_pod_address_pressure) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has no address for a new pod."
          description: "Run: kubectl ipam check --node {{ $labels.node }}"
      - alert: IPAMRangesOverlap
        expr: max by (node) (ipam_monitor_range_overlap) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} and another node hand out the same addresses."
          description: "Run: kubectl ipam check"
      - alert: IPAMSharedRangeNearlyFull
        # A spare goes to whichever node needs it, and so does a set-aside address in the end, unless it is a virtual machine's.
        expr: >-
          (sum by (range, zone) (max by (range, zone, state) (ipam_monitor_shared_addresses{state=~"free|spare|set-aside"}))
          - max by (range, zone) (ipam_monitor_shared_stopped_vm_addresses))
          / max by (range, zone) (ipam_monitor_shared_capacity_addresses > 1) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Less than 10% of the shared range {{ $labels.range }} is left{{ with $labels.zone }} for the nodes with {{ . }}{{ end }}."
          description: "Run: kubectl get ipamrange -o wide {{ $labels.range }}\nAn admin can move its rangeStart or rangeEnd while it is in use."
      - alert: IPAMAddressesOccupied
        expr: max by (range) (ipam_monitor_shared_addresses{state="occupied"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Something outside the cluster has addresses of the shared range {{ $labels.range }}."
          description: "Run: kubectl get ipamrange -o wide {{ $labels.range }}\nNo pod gets those. An admin can put them in spec.exclude."
      - alert: IPAMLeasesStranded
        expr: max by (range) (ipam_monitor_shared_addresses{state="stranded"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Addresses of the shared range {{ $labels.range }} are leased to nodes that are gone or out of touch."
          description: "Run: kubectl get ipamrange -o wide {{ $labels.range }}\nOnce such a node is surely powered off, an admin frees them with: kubectl ipam fence NODE\nIf a Node is only ever deleted after its machine, spec.fenceDeletedNodes frees them with no admin."
      - alert: IPAMLeaseConflict
        expr: max by (range) (ipam_monitor_shared_conflicts) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "An address of the shared range {{ $labels.range }} has two holders."
          description: "Run: kubectl get ipamrange -o wide {{ $labels.range }}"
      - alert: IPAMSharedRangeNotReady
        expr: max by (range) (ipam_monitor_shared_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No new lease is made from the shared range {{ $labels.range }}."
          description: "Run: kubectl get ipamrange -o wide {{ $labels.range }}"
      - alert: IPAMAgentGone
        # The agent's own series go with it, so the monitor tells.
        expr: max by (node) (ipam_monitor_agent_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} does not answer."
          description: "Run: kubectl get ipamnode -o wide {{ $labels.node }}"
      - alert: IPAMMonitorGone
        expr: count(max_over_time(ipam_monitor_info[1d])) unless count(ipam_monitor_agent_up)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No monitor hears from the agents, so the IPAMNodes and taints are out of date."
          description: "Run: kubectl ipam check"
      - alert: IPAMNodesWaiting
        expr: max(ipam_controller_waiting_nodes) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Nodes are waiting for pod CIDRs, and can start no pod."
          description: "Run: kubectl get nodes -o custom-columns=NODE:.metadata.name,CIDRS:.spec.podCIDRs\nAn admin sees why with: kubectl get events -n default --field-selector reportingComponent=ipam-controller,type=Warning"
      - alert: IPAMNodesOverlap
        expr: max(ipam_controller_overlapping_nodes) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Nodes have pod CIDRs that overlap."
          description: "Run: kubectl get nodes -o custom-columns=NODE:.metadata.name,CIDRS:.spec.podCIDRs"
      - alert: IPAMPoolNearlyFull
        expr: >-
          min by (pool) (ipam_controller_pool_nodes_left / (ipam_controller_pool_nodes_left + ipam_controller_pool_nodes)) < 0.15
          unless on (pool) ipam_controller_pool_has_fallback == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Less than 15% of pool {{ $labels.pool }} is left for new Nodes."
          description: "Run: kubectl get nodes -o custom-columns=NODE:.metadata.name,CIDRS:.spec.podCIDRs\nAn admin adds a pool after it, for the same Nodes, to the chart's controller.pools."
