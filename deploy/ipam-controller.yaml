# Rendered from deploy/chart by `make manifests`. Set the image and the CIDRs before you apply it.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: ipam-controller, namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ipam-controller}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: ipam-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ipam-controller}
subjects: [{kind: ServiceAccount, name: ipam-controller, namespace: "kube-system"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ipam-controller, namespace: "kube-system"}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-controller], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ipam-controller-events, namespace: default}
rules:
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ipam-controller, namespace: "kube-system"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ipam-controller}
subjects: [{kind: ServiceAccount, name: ipam-controller, namespace: "kube-system"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ipam-controller-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ipam-controller-events}
subjects: [{kind: ServiceAccount, name: ipam-controller, namespace: "kube-system"}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ipam-controller, namespace: "kube-system"}
spec:
  replicas: 2
  # The host ports keep the replicas on separate nodes, so on a small cluster a rolling
  # update would never end. Running nodes do not need the controller meanwhile.
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: ipam-controller}}
  template:
    metadata:
      labels: {"app.kubernetes.io/name":"ipam-controller"}
    spec:
      serviceAccountName: ipam-controller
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
        - {key: node.kubernetes.io/not-ready, operator: Exists}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
        - {key: node.cluster.x-k8s.io/uninitialized, operator: Exists}
        - {key: node.cilium.io/agent-not-ready, operator: Exists}
        - {key: "status-taint.cluster-autoscaler.kubernetes.io/ipam-full", operator: Exists}
      containers:
        - name: ipam-controller
          image: "localhost/ipam-controller:1.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          ports:
            - {name: metrics, containerPort: 10380}
            - {name: probes, containerPort: 10381}
          livenessProbe: {httpGet: {path: /healthz, port: probes}}
          readinessProbe: {httpGet: {path: /readyz, port: probes}}
          resources: {"requests":{"cpu":"10m","memory":"150Mi"}}
          args:
            - --metrics-bind-address=:10380
            - --health-probe-bind-address=:10381
            - --leader-elect-namespace=kube-system
            - --cluster-cidrs=10.244.0.0/16,fd00:244::/48
            - --service-cidrs=10.96.0.0/12
