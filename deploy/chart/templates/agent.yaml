{{- if .Values.agent.enabled -}}
# The name is fixed, because two agents with different modes would undo each other's work.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ipam-agent
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: ipam-agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ipam-agent}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson .Values.agent.maxUnavailable }}}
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
      priorityClassName: {{ .Values.agent.priorityClassName | quote }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector | toJson }}
      tolerations:
        - operator: Exists
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: agent
          {{- include "ipam.image" (list . "ipam-agent") | nindent 10 }}
          args:
            - agent
            - --mode={{ .Values.mode }}
            - --interval={{ .Values.agent.interval }}
            - --listen=:{{ .Values.agent.port }}
            {{- if .Values.agent.teardownOrphans }}
            - --teardown-orphans
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # With this, `kubectl exec POD -- ipam-gc ...` works on the node.
            - {name: IPAM_GC_ON_HOST, value: "1"}
            {{- with .Values.agent.hostFlags }}
            - {name: IPAM_GC_FLAGS, value: {{ join " " . | quote }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.agent.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
{{- end }}
