{{- if .Values.controller.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: ipam-controller, namespace: {{ .Release.Namespace }} }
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
subjects: [{kind: ServiceAccount, name: ipam-controller, namespace: {{ .Release.Namespace }} }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ipam-controller, namespace: {{ .Release.Namespace }} }
rules:
  # RBAC cannot limit a create to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-controller], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ipam-controller, namespace: {{ .Release.Namespace }} }
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ipam-controller}
subjects: [{kind: ServiceAccount, name: ipam-controller, namespace: {{ .Release.Namespace }} }]
---
# Events about Nodes live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ipam-controller-events, namespace: default}
rules:
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ipam-controller-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ipam-controller-events}
subjects: [{kind: ServiceAccount, name: ipam-controller, namespace: {{ .Release.Namespace }} }]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ipam-controller, namespace: {{ .Release.Namespace }} }
spec:
  replicas: {{ .Values.controller.replicas }}
  # The host ports keep the replicas on separate nodes, so on a small cluster a rolling
  # update would never end. Running nodes do not need the controller meanwhile.
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: ipam-controller}}
  template:
    metadata: {labels: {app.kubernetes.io/name: ipam-controller}}
    spec:
      serviceAccountName: ipam-controller
      priorityClassName: system-cluster-critical
      # No node has a pod network, cluster DNS or a Ready condition until this has run.
      hostNetwork: true
      dnsPolicy: Default
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
        - {key: node.kubernetes.io/not-ready, operator: Exists}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: ipam-controller
          ports:
            - {name: metrics, containerPort: 10380}
            - {name: probes, containerPort: 10381}
          livenessProbe: {httpGet: {path: /healthz, port: probes}}
          readinessProbe: {httpGet: {path: /readyz, port: probes}}
          resources: {{ toJson .Values.controller.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          {{- include "ipam.image" (list . "ipam-controller") | nindent 10 }}
          {{- with .Values.controller }}
          {{- if or .apiServer.host .env }}
          env:
            {{- if .apiServer.host }}
            - {name: KUBERNETES_SERVICE_HOST, value: {{ trimAll "[]" .apiServer.host | quote }}}
            - {name: KUBERNETES_SERVICE_PORT, value: {{ quote .apiServer.port }}}
            {{- end }}
            {{- range $name, $value := .env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          {{- end }}
          args:
            - --metrics-bind-address=:10380
            - --health-probe-bind-address=:10381
            - --leader-elect-namespace={{ $.Release.Namespace }}
            {{- if .clusterCIDRs }}
            - --cluster-cidrs={{ join "," .clusterCIDRs }}
            {{- else if not (has "--ipv6-source=ec2-prefix" .extraArgs) }}
            {{- fail "set controller.clusterCIDRs, as in --set 'controller.clusterCIDRs={10.244.0.0/16}'" }}
            {{- end }}
            {{- with .serviceCIDRs }}
            - --service-cidrs={{ join "," . }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- end }}
{{- end }}
