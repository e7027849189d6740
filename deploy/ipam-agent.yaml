# Rendered from deploy/chart by `make manifests`. Set the image and the mode before you apply it.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: ipam-monitor, namespace: "kube-system"}
---
# This is a template, since Helm never adds or updates what is in crds/ on an upgrade.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ipamnodes.ipam-local.dev}
spec:
  group: ipam-local.dev
  scope: Cluster
  names: {kind: IPAMNode, listKind: IPAMNodeList, plural: ipamnodes, singular: ipamnode}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Usage, type: string, jsonPath: .status.summary.usage}
        - {name: Used, type: integer, jsonPath: .status.summary.used}
        - {name: Free, type: string, jsonPath: .status.summary.free}
        - {name: Leaked, type: integer, jsonPath: .status.summary.leaked}
        - {name: Problems, type: integer, jsonPath: .status.summary.problems}
        - {name: Mode, type: string, jsonPath: .status.mode}
        - {name: Plugin, type: string, jsonPath: .status.plugin.name}
        - {name: Agent, type: string, jsonPath: .status.agent}
        - {name: Changed, type: date, jsonPath: .status.changed}
        - {name: Cooling, type: integer, jsonPath: .status.summary.cooling, priority: 1}
        - {name: Orphans, type: integer, jsonPath: .status.summary.orphans, priority: 1}
        - {name: Conflicts, type: integer, jsonPath: .status.summary.conflicts, priority: 1}
        - {name: Range, type: string, jsonPath: .status.summary.range, priority: 1}
        - {name: Version, type: string, jsonPath: .status.version, priority: 1}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: What a node's ipam-agent has told ipam-monitor. It names no pod but the agent's.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            status:
              type: object
              x-kubernetes-map-type: atomic
              properties:
                agent: {type: string, enum: [Answering, Absent, Silent, Garbled], description: The rest is set only while it is Answering.}
                pod: {type: string, description: The agent's.}
                message: {type: string, description: What most needs an admin's eye.}
                changed: {type: string, format: date-time, description: When the monitor last wrote this.}
                version: {type: string}
                mode: {type: string}
                supply: {type: string, enum: [available, unknown, cooling, none], description: What a new pod would meet.}
                summary:
                  description: The counts of addresses are those of the fullest range set.
                  type: object
                  properties:
                    usage: {type: string}
                    used: {type: integer}
                    cooling: {type: integer}
                    free: {type: string}
                    range: {type: string}
                    leaked: {type: integer}
                    orphans: {type: integer}
                    conflicts: {type: integer}
                    problems: {type: integer}
                plugin:
                  description: What the runtime runs as host-local.
                  type: object
                  properties:
                    name: {type: string}
                    version: {type: string}
                    drifts: {type: integer}
                    failure: {type: string, description: Why it is not what the mode asks for.}
                    kept: {type: string, description: Why an uninstall leaves ipam-local in place.}
                networks:
                  type: array
                  items:
                    type: object
                    properties:
                      network: {type: string}
                      dataDir: {type: string}
                      forPods: {type: boolean, description: Whether it is the runtime's own pod network.}
                      sharedRange: {type: string, description: The IPAMRange that it uses.}
                      outward: {type: boolean, description: Whether its pods can reach other nodes.}
                      supply: {type: string, enum: [available, unknown, cooling, none], description: What a new pod would meet.}
                      orphans: {type: integer}
                      verdicts: {type: object, additionalProperties: {type: integer}}
                      settings:
                        type: array
                        items: {type: object, properties: {key: {type: string}, value: {type: string}, from: {type: string}}}
                      rangeSets:
                        type: array
                        items:
                          type: object
                          properties:
                            ranges: {type: array, items: {type: string}}
                            capacity: {type: string}
                            used: {type: integer}
                            cooling: {type: integer}
                            free: {type: string}
                problems: {type: array, items: {type: object, properties: {code: {type: string}, file: {type: string}, key: {type: string}, message: {type: string}, remedy: {type: string}}}}
                warnings: {type: array, items: {type: object, properties: {code: {type: string}, file: {type: string}, key: {type: string}, message: {type: string}, remedy: {type: string}}}}
                skipped: {type: array, items: {type: string}, description: What check could not look at.}

---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ipam-monitor}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [ipam-local.dev], resources: [ipamnodes], verbs: [list, watch, create, patch]}
---
# Bind this to those who may look at the fleet, and do no more.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ipam-viewer}
rules:
  - {apiGroups: [ipam-local.dev], resources: [ipamnodes, ipamranges, ipamleases, ipamstickyaddresses], verbs: [get, list, watch]}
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
