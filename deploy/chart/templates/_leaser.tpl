{{/* The leaser's container, in the agent's pod. Only it mounts the token. */}}
{{- define "ipam.leaser" -}}
- name: leaser
  {{- include "ipam.image" (list . "controller") | nindent 2 }}
  command: [/usr/bin/ipam-leaser]
  args:
    - --node=$(NODE)
    - --in-container
    {{- range .Values.sharedRanges.dataDirs }}
    - {{ printf "--data-dir=%s" . | quote }}
    {{- end }}
  env:
    - {name: NODE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
    {{- with .Values.controller.apiServer }}
    {{- if .host }}
    - {name: KUBERNETES_SERVICE_HOST, value: {{ trimAll "[]" .host | quote }}}
    - {name: KUBERNETES_SERVICE_PORT, value: {{ int .port | quote }}}
    {{- end }}
    {{- end }}
  volumeMounts:
    - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    - {name: leases, mountPath: /run/ipam-local}
    {{- range $i, $dir := .Values.sharedRanges.dataDirs }}
    - {name: data-{{ $i }}, mountPath: {{ quote $dir }}}
    {{- end }}
  resources: {{ toJson .Values.sharedRanges.resources }}
  securityContext:
    # The plugin's files are root's. NET_ADMIN lets it ask the kernel which pod has an address, and NET_RAW the link.
    runAsUser: 0
    capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    seccompProfile: {type: RuntimeDefault}
    seLinuxOptions: {type: spc_t}
{{- end }}

{{- define "ipam.leaserVolumes" -}}
- name: token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
- {name: leases, hostPath: {path: /run/ipam-local, type: DirectoryOrCreate}}
{{- range $i, $dir := .Values.sharedRanges.dataDirs }}
- {name: data-{{ $i }}, hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}}
{{- end }}
{{- end }}
