{{- include "ipam.defaults" . -}}
{{- if and .Values.agent.enabled .Values.monitor.enabled -}}
{{- with .Values.monitor -}}
{{- /* A rollback changes the roles first, and the monitor that it ends must still mark the ranges as not ready. */ -}}
{{- $cluster := list
  `{apiGroups: [ipam-local.dev], resources: [ipamranges/status], verbs: [patch]}`
  `{apiGroups: [""], resources: [nodes], verbs: [list, watch]}`
  `{apiGroups: [""], resources: [nodes/status], verbs: [patch]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamnodes], verbs: [list, watch, create, patch]}` -}}
{{- if or (ne .onFull "report") (eq $.Values.mode "leave") -}}
{{- $cluster = append $cluster `{apiGroups: [""], resources: [nodes], verbs: [patch]}` -}}
{{- end -}}
{{- if eq .onFull "evict" -}}
{{- $cluster = concat $cluster (list
  `{apiGroups: [""], resources: [pods, events], verbs: [list]}`
  `{apiGroups: [""], resources: [pods/eviction], verbs: [create]}`) -}}
{{- end -}}
{{- if $.Values.sharedRanges.enabled -}}
{{- $cluster = concat $cluster (list
  `{apiGroups: [ipam-local.dev], resources: [ipamranges], verbs: [list, watch, patch]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamrequests/status], verbs: [patch]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamleases], verbs: [get, list, watch, create, update, delete]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamfences, ipamrollcalls], verbs: [list, watch, create, delete]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamrequests], verbs: [get, list, watch, delete]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamstickyaddresses], verbs: [list, watch, create, update, delete]}`
  `{apiGroups: [whereabouts.cni.cncf.io], resources: [ippools], verbs: [list, watch, create, patch]}`
  `{apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}`
  `{apiGroups: [kubevirt.io], resources: [virtualmachines], verbs: [list, watch]}`
  `{apiGroups: [kubevirt.io], resources: [virtualmachineinstances], verbs: [get, list]}`
  `{apiGroups: [kubevirt.io], resources: [virtualmachineinstancemigrations], verbs: [get]}`
  `{apiGroups: [""], resources: [namespaces], verbs: [list]}`
  `{apiGroups: [""], resources: [nodes, pods], verbs: [get, list]}`) -}}
{{- end -}}
{{- include "ipam.rights" (dict "root" $ "name" "ipam-monitor" "cluster" $cluster
  "own" (list `{apiGroups: [""], resources: [pods], verbs: [list, watch]}`
    `{apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}`
    `{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}`
    `{apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-monitor], verbs: [get, update]}`)
  "events" (list `{apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}`)) }}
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
apiVersion: apps/v1
kind: Deployment
metadata: {name: ipam-monitor, namespace: {{ quote $.Release.Namespace }}}
spec:
  replicas: {{ int .replicas }}
  # On a cluster of one node, the old pod must give up the host ports first.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app.kubernetes.io/name: ipam-monitor}}
  template:
    metadata:
      {{- include "ipam.metadata" (list . (dict "app.kubernetes.io/name" "ipam-monitor") dict) | nindent 6 }}
    spec:
      serviceAccountName: ipam-monitor
      {{- include "ipam.placement" (list $ . "a ready node") | nindent 6 }}
      containers:
        - name: ipam-monitor
          {{- include "ipam.unprivileged" (list $ dict) | nindent 10 }}
          command: [/usr/bin/ipam-monitor]
          args:
            - --on-full={{ .onFull }}
            {{- if eq $.Values.mode "leave" }}
            - --leave
            {{- end }}
            {{- if $.Values.sharedRanges.enabled }}
            - --shared-ranges
            {{- end }}
            - --taint-key={{ .taintKey }}
            - --namespace={{ $.Release.Namespace }}
            - --leader-elect-namespace={{ $.Release.Namespace }}
            - --metrics-bind-address=:{{ int .port }}
            - --health-probe-bind-address=:{{ add1 .port }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int .port }}}
            - {name: probes, containerPort: {{ add1 .port }}}
          livenessProbe: {httpGet: {path: /healthz, port: probes}}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 3}
          resources: {{ toJson .resources }}
{{- end }}
{{- end }}
