{{- include "ipam.defaults" . -}}
{{- $monitored := and .Values.agent.enabled .Values.monitor.enabled -}}
{{- $untaint := list
  `{apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}` -}}
{{- $clean := concat $untaint (list
  `{apiGroups: [""], resources: [nodes/status], verbs: [patch]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamnodes], verbs: [list, deletecollection]}`
  `{apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [ipam-monitor], verbs: [delete]}`) -}}
{{- $look := list `{apiGroups: [ipam-local.dev], resources: [ipamleases, ipamrequests], verbs: [list]}` -}}
{{- $removeRanges := append $look `{apiGroups: [ipam-local.dev], resources: [ipamranges], verbs: [list, patch, delete]}` -}}
{{- $kept := list -}}
{{- range list "ipamranges" "ipamleases" "ipamrequests" "ipamstickyaddresses" "ipamfences" "ipamrollcalls" -}}
{{- $kept = append $kept (printf "%s.ipam-local.dev" .) -}}
{{- end -}}
{{- $removeKept := printf `{apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], resourceNames: %s, verbs: [delete]}` (toJson $kept) -}}
{{- $events := list `{apiGroups: [events.k8s.io], resources: [events], verbs: [create]}` -}}
{{- $ownPods := list `{apiGroups: [""], resources: [pods], verbs: [list, delete]}` -}}
{{- $ownClean := concat $ownPods (list
  `{apiGroups: [rbac.authorization.k8s.io], resources: [rolebindings], resourceNames: [ipam-monitor], verbs: [delete]}`
  `{apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-monitor], verbs: [delete]}`) -}}
{{- $hooks := list -}}

{{- if .Values.agent.enabled -}}
{{- $hooks = append $hooks (dict "command" "wait" "events" list "when" "test"
  "cluster" (list `{apiGroups: [""], resources: [nodes], verbs: [list]}` `{apiGroups: [ipam-local.dev], resources: [ipamnodes], verbs: [list]}`)
  "own" (list `{apiGroups: [""], resources: [pods], verbs: [list]}` `{apiGroups: [apps], resources: [daemonsets], verbs: [list]}`
    `{apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-monitor], verbs: [get]}`)) -}}
{{- end -}}

{{- if and .Values.agent.enabled (or .Values.uninstall.restoreStock $monitored) -}}
{{- $hooks = append $hooks (dict "command" (ternary "uninstall" "clean" .Values.uninstall.restoreStock) "when" "pre-delete"
  "cluster" (concat $clean $removeRanges (list $removeKept))
  "own" (concat $ownClean (list `{apiGroups: [apps], resources: [daemonsets], verbs: [list]}`
    `{apiGroups: [""], resources: [serviceaccounts], resourceNames: [ipam-leaser], verbs: [delete]}`
    `{apiGroups: [apps], resources: [daemonsets], resourceNames: [ipam-agent, ipam-agent-canary], verbs: [patch]}`))
  "events" $events) -}}
{{- end -}}

{{- /* Helm shows only the name of a hook that fails, so these two say why in theirs. A rollback runs the hooks of the revision that it goes to. */ -}}
{{- if .Values.sharedRanges.enabled -}}
{{- $hooks = append $hooks (dict "name" "ipam-refuses-while-pods-use-a-shared-range" "command" "remove-ranges" "when" "pre-delete" "isRefusal" true
  "cluster" $removeRanges "own" $ownPods "events" $events) -}}
{{- else if .Values.agent.enabled -}}
{{- $hooks = append $hooks (dict "name" "ipam-refuses-while-pods-use-a-shared-range" "command" "guard" "when" "pre-rollback" "isRefusal" true
  "cluster" $look "own" $ownPods "events" $events) -}}
{{- end -}}

{{- /* In report the monitor has no right to remove its taints, and once it is off it removes nothing. */ -}}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace "ipam-monitor" -}}
{{- if and $monitored (eq .Values.monitor.onFull "report") -}}
{{- $wasTainting := and $running (not (contains "--on-full=report" (toJson $running.spec))) -}}
{{- $hooks = append $hooks (dict "command" "untaint" "when" (ternary "post-upgrade,post-rollback" "post-rollback" (not (empty $wasTainting)))
  "cluster" $untaint "own" $ownPods) -}}
{{- else if not $monitored -}}
{{- $hooks = append $hooks (dict "command" "clean" "when" (ternary "post-upgrade,post-rollback" "post-rollback" (not (empty $running)))
  "cluster" $clean "own" $ownClean) -}}
{{- end -}}

{{- /* `helm template` prints a hook like any other object, and kubectl would run the uninstall. lookup finds nothing there. */ -}}
{{- range ternary list $hooks (empty (lookup "v1" "Namespace" "" "kube-system")) }}
{{- $name := .name | default (printf "ipam-%s" (last (splitList "," .when))) }}
{{- $hook := dict "helm.sh/hook" .when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $weight := ternary -3 -1 (hasKey . "isRefusal") }}
{{- $_ := set $hook "helm.sh/hook-weight" (toString (add1 $weight)) }}
---
{{ include "ipam.rights" (merge (dict "root" $ "name" $name "annotations" (set (deepCopy $hook) "helm.sh/hook-weight" (toString $weight))) .) }}
---
{{- if eq .when "test" }}
{{- /* `helm test --logs` reads the log of a Pod, and only of one that is still there. */}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  {{- $_ := set $hook "helm.sh/hook-delete-policy" "before-hook-creation" }}
  {{- include "ipam.metadata" (list $.Values.monitor (dict "app.kubernetes.io/name" "ipam-hook") $hook) | nindent 2 }}
spec:
  {{- include "ipam.hook" (list $ $name .command .when) | nindent 2 }}
{{- else }}
apiVersion: batch/v1
kind: Job
metadata: {name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}, annotations: {{ toJson $hook }}}
spec:
  backoffLimit: {{ ternary 0 2 (hasKey . "isRefusal") }}
  template:
    metadata:
      {{- include "ipam.metadata" (list $.Values.monitor (dict "app.kubernetes.io/name" "ipam-hook") dict) | nindent 6 }}
    spec:
      {{- include "ipam.hook" (list $ $name .command .when) | nindent 6 }}
{{- end }}
{{- end }}

{{- define "ipam.hook" -}}
{{- $ := index . 0 -}}
restartPolicy: Never
serviceAccountName: {{ index . 1 }}
{{ include "ipam.placement" (list $ $.Values.monitor "any node") }}
containers:
  - name: hook
    {{- include "ipam.unprivileged" (list $ dict) | nindent 4 }}
    command: [/usr/bin/ipam-monitor]
    args:
      - {{ index . 2 }}
      - --namespace={{ $.Release.Namespace }}
      - --taint-key={{ $.Values.monitor.taintKey }}
      {{- /* Their resources are kept when shared ranges are turned off, so every uninstall looks for them. */}}
      {{- if eq (index . 3) "pre-delete" }}
      - --shared-ranges
      {{- end }}
      {{- if eq (index . 2) "uninstall" }}
      - --timeout={{ $.Values.uninstall.timeout }}
      {{- end }}
      {{- if ne (index . 2) "wait" }}
      - --job={{ index . 1 }}
      {{- end }}
    resources: {{ toJson $.Values.monitor.resources }}
{{- end }}
