{{- include "ipam.defaults" . -}}
{{- $agent := .Values.agent -}}
{{- $canary := .Values.canary -}}
{{- if $agent.enabled -}}

{{- /* A dead node's pod is never ready, and would use up maxUnavailable. So each one adds to it. */ -}}
{{- $dead := 0 -}}
{{- $nodes := list -}}
{{- range (lookup "v1" "Node" "" "").items -}}
{{- $labels := .metadata.labels | default dict -}}
{{- if and (ne (get $labels "eks.amazonaws.com/compute-type") "fargate") (ne (get $labels "type") "virtual-kubelet") -}}
{{- $nodes = append $nodes . -}}
{{- end -}}
{{- end -}}
{{- range $nodes -}}
{{- range .status.conditions -}}
{{- if and (eq .type "Ready") (eq .status "Unknown") }}{{ $dead = add1 $dead }}{{ end -}}
{{- end -}}
{{- end -}}
{{- $unavailable := $agent.maxUnavailable -}}
{{- if and $dead (kindIs "string" $unavailable) -}}
{{- $unavailable = add $dead (div (add 99 (mul (len $nodes) (trimSuffix "%" $unavailable))) 100) -}}
{{- else if $dead -}}
{{- $unavailable = add $dead $unavailable -}}
{{- end -}}

{{- /* A DaemonSet's pod never starts on a Fargate or virtual Node, and would hold up every update. */ -}}
{{- $real := include "ipam.excluding" (list $agent.affinity (dict "eks.amazonaws.com/compute-type" "fargate")) | fromJson -}}
{{- $real = include "ipam.excluding" (list $real (dict "type" "virtual-kubelet")) | fromJson -}}
{{- $others := $real -}}
{{- if $canary.nodeSelector -}}
{{- $others = include "ipam.excluding" (list $real $canary.nodeSelector) | fromJson -}}
{{- end -}}

{{- $sets := list (dict "name" "ipam-agent" "mode" .Values.mode "defaults" .Values.pluginDefaults "affinity" $others "selector" dict "labels" dict) -}}
{{- if $canary.nodeSelector -}}
{{- range $key, $value := $canary.nodeSelector -}}
{{- if and (hasKey $agent.nodeSelector $key) (ne (get $agent.nodeSelector $key) $value) -}}
{{- fail (printf "canary.nodeSelector and agent.nodeSelector give %s different values" $key) -}}
{{- end -}}
{{- end -}}
{{- $sets = append $sets (dict "name" "ipam-agent-canary" "mode" ($canary.mode | default .Values.mode)
  "defaults" ($canary.pluginDefaults | default .Values.pluginDefaults) "affinity" $real
  "selector" (deepCopy $canary.nodeSelector) "labels" (dict "app.kubernetes.io/component" "canary")) -}}
{{- end -}}

{{- range $sets }}
{{- $labels := set .labels "app.kubernetes.io/name" "ipam-agent" }}
---
# The name is fixed, and every agent has one host port, so no node ever has two at work.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson $unavailable }}}
  template:
    metadata:
      {{- include "ipam.metadata" (list $agent (deepCopy $labels) dict) | nindent 6 }}
    spec:
      # The evidence is the host's links, processes and mounts. On the host network,
      # the agent also starts on a node that has no address left for a pod.
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      # If this were left out, the API server would put the last one back.
      serviceAccountName: {{ ternary "ipam-leaser" "default" $.Values.sharedRanges.enabled }}
      {{- if $.Values.sharedRanges.enabled }}
      volumes: {{- include "ipam.leaserVolumes" $ | nindent 8 }}
      {{- end }}
      enableServiceLinks: false
      priorityClassName: {{ quote $agent.priorityClassName }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .selector $agent.nodeSelector | toJson }}
      {{- with .affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: agent
          {{- include "ipam.image" (list $ "agent") | nindent 10 }}
          args:
            - agent
            - --mode={{ .mode }}
            - --interval={{ $agent.interval }}
            - --listen=:{{ int $agent.port }}
            {{- if and (eq .mode "replace") .defaults }}
            - {{ printf "--plugin-defaults=%s" (toJson .defaults) | quote }}
            {{- end }}
            {{- if $.Values.sharedRanges.enabled }}
            - --shared-ranges
            {{- end }}
            {{- if $agent.teardownOrphans }}
            - --teardown-orphans
            {{- end }}
            {{- if $agent.logHistory }}
            - --log-history
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # With these, `kubectl exec POD -- ipam-gc ...` works on the node, and its advice is for kubectl.
            - {name: IPAM_GC_ON_HOST, value: "1"}
            - {name: IPAM_GC_NODE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
            - {name: IPAM_GC_NAMESPACE, value: {{ quote $.Release.Namespace }}}
            - {name: IPAM_GC_MODE, value: {{ .mode }}}
            {{- with $agent.hostFlags }}
            - {name: IPAM_GC_FLAGS, value: {{ join " " . | quote }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int $agent.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
          resources: {{ toJson $agent.resources }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
        {{- if $.Values.sharedRanges.enabled }}
        {{- include "ipam.leaser" $ | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
