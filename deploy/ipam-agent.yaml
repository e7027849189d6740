# Rendered from deploy/chart by `make manifests`. Set the image and the mode before you apply it.
---
# The name is fixed, because two agents with different modes would undo each other's work.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ipam-agent
  namespace: kube-system
  labels: {app.kubernetes.io/name: ipam-agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ipam-agent}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 3}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ipam-agent}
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
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/ipam-agent:1.0.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --mode=observe
            - --interval=1m
            - --listen=:10382
          env:
            # With this, `kubectl exec POD -- ipam-gc ...` works on the node.
            - {name: IPAM_GC_ON_HOST, value: "1"}
          ports:
            - {name: metrics, containerPort: 10382}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"5m","memory":"48Mi"}}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
