# observe changes nothing on the nodes. collect frees leaked addresses. replace also
# keeps ipam-local in host-local's place.
mode: observe

image:
  # What you gave `make image` as PUSH. The images are REPOSITORY/ipam-agent and
  # REPOSITORY/ipam-controller.
  repository: localhost
  # `make -s image-tag` prints it. If it is empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

agent:
  enabled: true
  interval: 1m
  # The node's own port for /metrics and the probes, since the pod is on the host network.
  port: 10382
  # Also remove sandboxes that the runtime has forgotten. It does nothing in observe.
  teardownOrphans: false
  # More flags for `ipam-gc agent`, such as --grace=5m.
  extraArgs: []
  # Flags that say where things are on the nodes, such as --data-dir=/run/cni. They also
  # apply to `kubectl ipam`. Few nodes need any.
  hostFlags: []
  # How many nodes are updated at a time.
  maxUnavailable: 3
  priorityClassName: system-node-critical
  nodeSelector: {}
  resources:
    requests: {cpu: 5m, memory: 48Mi}
    # Enough for a run that frees 250,000 leaks.
    limits: {memory: 512Mi}

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# It gives each Node its pod CIDRs. Turn off --allocate-node-cidrs first.
controller:
  enabled: false
  replicas: 2
  clusterCIDRs: []
  serviceCIDRs: []
  # The API server's own address, for a new cluster whose ClusterIP does not work
  # until the nodes have CIDRs.
  apiServer:
    host: ""
    port: 6443
  extraArgs: []
  # Such as AWS_REGION.
  env: {}
  resources:
    requests: {cpu: 10m, memory: 150Mi}
