# observe changes nothing on the nodes. collect frees leaked addresses. replace also
# keeps ipam-local in host-local's place. leave undoes it all, before a removal without Helm.
mode: observe

# In replace, each node's /etc/cni/ipam-local/defaults.json, such as {cooldownPolicy: bestEffort}.
pluginDefaults: {}

# Nodes with these labels run another mode, or other defaults.
canary:
  nodeSelector: {}
  mode: ""
  pluginDefaults: {}

image:
  # The images are REPOSITORY/ipam-agent and REPOSITORY/ipam-controller. The monitor and the leaser are in the second.
  repository: localhost
  # If it is empty, the chart's appVersion is used, and a released chart also pins each digest.
  tag: ""
  digests: {agent: "", controller: ""}
  pullPolicy: IfNotPresent
  pullSecrets: []

agent:
  enabled: true
  interval: 1m
  # The node's own port for /metrics, the monitor and the probes, since the pod is on the host network.
  # OpenShift lets only 9000 to 9999 through between nodes.
  port: 10382
  # Also remove sandboxes that the runtime has forgotten. It does nothing in observe.
  teardownOrphans: false
  # Print each event of the history in the pod's log, so that it outlives the node.
  logHistory: false
  # More flags for `ipam-gc agent`, such as --grace=5m.
  extraArgs: []
  # Flags that say where things are on the nodes, such as --data-dir=/run/cni. They also
  # apply to `kubectl ipam`. Few nodes need any.
  hostFlags: []
  # How many live nodes are updated at a time, and so how many a bad release reaches.
  maxUnavailable: 3
  priorityClassName: system-node-critical
  nodeSelector: {}
  affinity: {}
  tolerations: [{operator: Exists}]
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 5m, memory: 48Mi}
    # Enough for a run that frees 250,000 leaks.
    limits: {memory: 512Mi}

# It keeps an IPAMNode for each Node. The hooks are scheduled as it is.
monitor:
  enabled: true
  # For a node with no address left: report, taint, or evict its stuck pods too.
  onFull: report
  taintKey: status-taint.cluster-autoscaler.kubernetes.io/ipam-full
  replicas: 1
  # The node's own port for /metrics. The next one is for the probes.
  port: 10383
  extraArgs: []
  nodeSelector: {}
  affinity: {}
  # These are added to those that it needs.
  tolerations: []
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 200Mi}

# One range for all nodes, as a Multus network needs. It takes Kubernetes 1.32, the monitor, and collect or replace.
sharedRanges:
  enabled: false
  # Every dataDir of a network that uses one. The leaser sees no other directory of the node's.
  dataDirs: [/var/lib/cni/networks]
  # These are the leaser's, which is a second container in the agent's pod.
  resources:
    requests: {cpu: 5m, memory: 40Mi}

uninstall:
  # Whether `helm uninstall` puts host-local back. Without it, each node keeps the plugin that it has.
  restoreStock: true
  # How long it waits for a node. Helm's own --timeout must be longer.
  timeout: 3m

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap that Grafana's sidecar loads.
dashboard:
  enabled: false
  labels: {}

# It gives each Node its pod CIDRs. Turn off --allocate-node-cidrs first.
controller:
  enabled: false
  replicas: 2
  # Such as [{name: edge, cidrs: [10.9.0.0/20], maskSizes: [auto], nodeSelector: {tier: edge}}].
  pools: []
  # A last pool, for every Node.
  clusterCIDRs: []
  serviceCIDRs: []
  # The API server's own address, for a cluster whose ClusterIP does not work
  # until the nodes have CIDRs. The monitor and the hooks use it too.
  apiServer:
    host: ""
    port: 6443
  extraArgs: []
  # Such as AWS_REGION.
  env: {}
  nodeSelector: {}
  affinity: {}
  # These are added to those that it needs.
  tolerations: []
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 150Mi}
