# Rendered from deploy/chart by `make manifests`. Set the image and the mode before you apply it.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: ipam-monitor, namespace: "kube-system"}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipamnodes.ipam-local.dev
spec:
  group: ipam-local.dev
  names:
    kind: IPAMNode
    listKind: IPAMNodeList
    plural: ipamnodes
    singular: ipamnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.summary.usage
      name: Usage
      type: string
    - jsonPath: .status.summary.used
      name: Used
      type: integer
    - jsonPath: .status.summary.free
      name: Free
      type: string
    - jsonPath: .status.summary.leaked
      name: Leaked
      type: integer
    - jsonPath: .status.summary.problems
      name: Problems
      type: integer
    - jsonPath: .status.mode
      name: Mode
      type: string
    - jsonPath: .status.plugin.name
      name: Plugin
      type: string
    - jsonPath: .status.agent
      name: Agent
      type: string
    - jsonPath: .status.changed
      name: Changed
      type: date
    - jsonPath: .status.summary.cooling
      name: Cooling
      priority: 1
      type: integer
    - jsonPath: .status.summary.orphans
      name: Orphans
      priority: 1
      type: integer
    - jsonPath: .status.summary.conflicts
      name: Conflicts
      priority: 1
      type: integer
    - jsonPath: .status.summary.range
      name: Range
      priority: 1
      type: string
    - jsonPath: .status.version
      name: Version
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: IPAMNode is what a node's ipam-agent has told ipam-monitor. It
          has its Node's name, and names no pod but the agent's.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          status:
            description: Status is the node's state, as the monitor last wrote it.
            properties:
              agent:
                description: Agent is how the monitor fares with the node's agent.
                enum:
                - Answering
                - Absent
                - Silent
                - Garbled
                type: string
              changed:
                description: Changed is when the monitor last wrote this.
                format: date-time
                type: string
              lastGrant:
                description: |-
                  LastGrant is when the newest reservation of that network was made, by the node's clock.
                  It is set if Supply is None, and only the monitor sees it.
                type: string
              message:
                description: Message is what most needs an admin's eye.
                type: string
              mode:
                description: Mode is how much the agent changes on its node.
                type: string
              networks:
                description: Networks are the node's, with the pod network first.
                items:
                  description: Network is one of the node's.
                  properties:
                    dataDir:
                      description: DataDir is where the node keeps its reservations.
                      type: string
                    forPods:
                      description: ForPods is whether it is the runtime's own pod
                        network.
                      type: boolean
                    network:
                      description: Name is that of the CNI network.
                      type: string
                    orphans:
                      description: Orphans counts the sandboxes that the runtime has
                        forgotten.
                      type: integer
                    outward:
                      description: Outward is whether its pods can reach other nodes,
                        which must then not use the same range.
                      type: boolean
                    rangeSets:
                      description: Sets are its range sets.
                      items:
                        description: Set is one range set.
                        properties:
                          capacity:
                            description: Capacity is how many addresses it has. It
                              is a decimal number, which for IPv6 is too large for
                              JSON's.
                            type: string
                          cooling:
                            description: Cooling counts those that are withheld for
                              the cooldown.
                            type: integer
                          free:
                            description: Free is the rest, also as a decimal number.
                            type: string
                          ranges:
                            description: Ranges are its ranges, as FIRST-LAST.
                            items:
                              type: string
                            type: array
                          used:
                            description: Used counts those that are reserved.
                            type: integer
                        type: object
                      type: array
                    settings:
                      description: Settings are ipam-local's keys, as they are in
                        force.
                      items:
                        description: Setting is a key of ipam-local's, and where its
                          value came from.
                        properties:
                          from:
                            description: Origin is where that was set.
                            type: string
                          key:
                            description: Key is its name under ipam.
                            type: string
                          value:
                            description: Value is the one that is in force.
                            type: string
                        required:
                        - from
                        - key
                        - value
                        type: object
                      type: array
                    sharedRange:
                      description: SharedRange names the IPAMRange that it uses. Its
                        counts are then only this node's part.
                      type: string
                    supply:
                      description: Supply is what a new pod would meet.
                      enum:
                      - available
                      - unknown
                      - cooling
                      - none
                      type: string
                    verdicts:
                      additionalProperties:
                        type: integer
                      description: Verdicts counts the reservations by their verdicts.
                      type: object
                  type: object
                type: array
              node:
                description: Node is the name of the node that says this. Another
                  machine may have a dead node's IP address.
                type: string
              plugin:
                description: Plugin is what the runtime runs as host-local.
                properties:
                  drifts:
                    description: Drifts counts how often something has put stock back
                      since the agent started.
                    type: integer
                  failure:
                    description: Failure says why the plugin or its defaults are not
                      what the agent's mode asks for.
                    type: string
                  kept:
                    description: Kept says why an agent that is being uninstalled
                      has left ipam-local in place.
                    type: string
                  name:
                    description: Name is host-local or ipam-local.
                    type: string
                  version:
                    description: Version is that of the binary.
                    type: string
                type: object
              pod:
                description: Pod is the agent's.
                type: string
              problems:
                description: Problems are what ipam-gc check has found.
                items:
                  description: Problem is one thing that is wrong, or as a warning
                    probably is.
                  properties:
                    code:
                      description: Code names its kind.
                      type: string
                    file:
                      description: File is the config that has it, and is empty for
                        a problem of the node's.
                      type: string
                    key:
                      description: Key is where in that file.
                      type: string
                    message:
                      description: Message says what is wrong.
                      type: string
                    remedy:
                      description: 'Remedy is short lines. If there is a command,
                        the first is "run: " and that command.'
                      type: string
                  required:
                  - code
                  - file
                  - key
                  - message
                  - remedy
                  type: object
                type: array
              skipped:
                description: Skipped says what it could not look at.
                items:
                  type: string
                type: array
              summary:
                description: Summary has the columns of kubectl get. Its counts of
                  addresses are those of the fullest range set.
                properties:
                  conflicts:
                    description: Conflicts counts the addresses that have two holders.
                    type: integer
                  cooling:
                    description: Cooling counts those that are withheld for the cooldown.
                    type: integer
                  free:
                    description: Free counts the rest.
                    type: string
                  leaked:
                    description: Leaked counts the node's reservations whose sandboxes
                      are gone.
                    type: integer
                  orphans:
                    description: Orphans counts the sandboxes that the runtime has
                      forgotten.
                    type: integer
                  problems:
                    description: Problems counts what ipam-gc check has found.
                    type: integer
                  range:
                    description: Range has the ranges of the set.
                    type: string
                  usage:
                    description: Usage is the share of the addresses that are used
                      or cooling.
                    type: string
                  used:
                    description: Used counts those that are reserved.
                    type: integer
                required:
                - conflicts
                - cooling
                - leaked
                - orphans
                - problems
                - used
                type: object
              supply:
                description: Supply is what a new pod would meet on the runtime's
                  own pod network.
                enum:
                - available
                - unknown
                - cooling
                - none
                type: string
              version:
                description: Version is the agent's.
                type: string
              warnings:
                description: Warnings are what it has found that stops no pod yet.
                items:
                  description: Problem is one thing that is wrong, or as a warning
                    probably is.
                  properties:
                    code:
                      description: Code names its kind.
                      type: string
                    file:
                      description: File is the config that has it, and is empty for
                        a problem of the node's.
                      type: string
                    key:
                      description: Key is where in that file.
                      type: string
                    message:
                      description: Message says what is wrong.
                      type: string
                    remedy:
                      description: 'Remedy is short lines. If there is a command,
                        the first is "run: " and that command.'
                      type: string
                  required:
                  - code
                  - file
                  - key
                  - message
                  - remedy
                  type: object
                type: array
            type: object
            x-kubernetes-map-type: atomic
        type: object
    served: true
    storage: true
    subresources: {}

---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ipam-monitor}
rules:
  - {apiGroups: [ipam-local.dev], resources: [ipamranges/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [ipam-local.dev], resources: [ipamnodes], verbs: [list, watch, create, patch]}
---
# Bind this to those who may look at the fleet, and do no more.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ipam-viewer}
rules:
  - {apiGroups: [ipam-local.dev], resources: [ipamnodes, ipamranges, ipamleases, ipamstickyaddresses, ipamfences], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-monitor], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: ipam-monitor}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ipam-monitor}
subjects: [{kind: ServiceAccount, name: ipam-monitor, namespace: "kube-system"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ipam-monitor, namespace: "kube-system"}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-monitor], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ipam-monitor-events, namespace: default}
rules:
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ipam-monitor, namespace: "kube-system"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ipam-monitor}
subjects: [{kind: ServiceAccount, name: ipam-monitor, namespace: "kube-system"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ipam-monitor-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ipam-monitor-events}
subjects: [{kind: ServiceAccount, name: ipam-monitor, namespace: "kube-system"}]
---
# The name is fixed, and every agent has one host port, so no node ever has two at work.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ipam-agent
  namespace: "kube-system"
  labels: {"app.kubernetes.io/name":"ipam-agent"}
spec:
  selector:
    matchLabels: {"app.kubernetes.io/name":"ipam-agent"}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 3}
  template:
    metadata:
      labels: {"app.kubernetes.io/name":"ipam-agent"}
    spec:
      # The evidence is the host's links, processes and mounts. On the host network,
      # the agent also starts on a node that has no address left for a pod.
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      # If this were left out, the API server would put the last one back.
      serviceAccountName: default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector: {"kubernetes.io/os":"linux"}
      affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"eks.amazonaws.com/compute-type","operator":"NotIn","values":["fargate"]},{"key":"type","operator":"NotIn","values":["virtual-kubelet"]}]}]}}}
      tolerations: [{"operator":"Exists"}]
      containers:
        - name: agent
          image: "localhost/ipam-agent:1.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --mode=observe
            - --interval=1m
            - --listen=:10382
          env:
            # With these, `kubectl exec POD -- ipam-gc ...` works on the node, and its advice is for kubectl.
            - {name: IPAM_GC_ON_HOST, value: "1"}
            - {name: IPAM_GC_NODE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
            - {name: IPAM_GC_NAMESPACE, value: "kube-system"}
            - {name: IPAM_GC_MODE, value: observe}
          ports:
            - {name: metrics, containerPort: 10382}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"5m","memory":"48Mi"}}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true

---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ipam-monitor, namespace: "kube-system"}
spec:
  replicas: 1
  # On a cluster of one node, the old pod must give up the host ports first.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app.kubernetes.io/name: ipam-monitor}}
  template:
    metadata:
      labels: {"app.kubernetes.io/name":"ipam-monitor"}
    spec:
      serviceAccountName: ipam-monitor
      priorityClassName: system-cluster-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: node-role.kubernetes.io/master, operator: Exists}
        - {key: node-role.kubernetes.io/etcd, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
        - {key: node.cluster.x-k8s.io/uninitialized, operator: Exists}
        - {key: node.cilium.io/agent-not-ready, operator: Exists}
        - {key: "status-taint.cluster-autoscaler.kubernetes.io/ipam-full", operator: Exists}
      containers:
        - name: ipam-monitor
          image: "localhost/ipam-controller:1.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          command: [/usr/bin/ipam-monitor]
          args:
            - --on-full=report
            - --taint-key=status-taint.cluster-autoscaler.kubernetes.io/ipam-full
            - --namespace=kube-system
            - --leader-elect-namespace=kube-system
            - --metrics-bind-address=:10383
            - --health-probe-bind-address=:10384
          ports:
            - {name: metrics, containerPort: 10383}
            - {name: probes, containerPort: 10384}
          livenessProbe: {httpGet: {path: /healthz, port: probes}}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 3}
          resources: {"requests":{"cpu":"10m","memory":"200Mi"}}
