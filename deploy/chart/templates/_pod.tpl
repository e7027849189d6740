{{/* Takes a list of the chart's context, and "agent" or "controller". */}}
{{- define "ipam.image" -}}
{{- $ := index . 0 -}}
{{- $name := index . 1 -}}
{{- $tag := $.Values.image.tag | default $.Chart.AppVersion -}}
{{- $digest := index $.Values.image.digests $name -}}
{{- if and (not $digest) (eq $tag $.Chart.AppVersion) -}}
{{- $digest = index ($.Chart.Annotations | default dict) (printf "ipam-local.dev/%s-digest" $name) | default "" -}}
{{- end -}}
image: {{ printf "%s/ipam-%s:%s@%s" (trimSuffix "/" $.Values.image.repository) $name $tag $digest | trimSuffix "@" | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
{{- end }}

{{/* A pod's metadata. Takes a list of a workload's values, our labels, and our annotations. Ours win. */}}
{{- define "ipam.metadata" -}}
labels: {{ merge (index . 1) (index . 0).podLabels | toJson }}
{{- with merge (index . 2) (index . 0).podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/*
Where a pod of the controller's image runs. Takes a list of the chart's context, a workload's values, and
"any node" or "a ready node". The controller needs any, since a node is not ready until it has its CIDRs.
It is on the host network, since the cluster may have no pod network yet, or no address left in it.
*/}}
{{- define "ipam.placement" -}}
{{- $ := index . 0 -}}
{{- $values := index . 1 -}}
priorityClassName: system-cluster-critical
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $values.nodeSelector | toJson }}
{{- with $values.affinity }}
affinity: {{ toJson . }}
{{- end }}
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: node-role.kubernetes.io/master, operator: Exists}
  - {key: node-role.kubernetes.io/etcd, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
  {{- if eq (index . 2) "any node" }}
  - {key: node.kubernetes.io/not-ready, operator: Exists}
  {{- else }}
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
  {{- end }}
  - {key: node.kubernetes.io/network-unavailable, operator: Exists}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
  - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
  - {key: node.cluster.x-k8s.io/uninitialized, operator: Exists}
  - {key: node.cilium.io/agent-not-ready, operator: Exists}
  - {key: {{ quote $.Values.monitor.taintKey }}, operator: Exists}
  {{- range $values.tolerations }}
  - {{ toJson . }}
  {{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The parts of a container of the controller's image. Takes a list of the chart's context and more variables. */}}
{{- define "ipam.unprivileged" -}}
{{- $ := index . 0 -}}
{{- $env := list -}}
{{- with $.Values.controller.apiServer -}}
{{- if .host -}}
{{- $env = list (dict "name" "KUBERNETES_SERVICE_HOST" "value" (trimAll "[]" .host)) (dict "name" "KUBERNETES_SERVICE_PORT" "value" (toString (int .port))) -}}
{{- end -}}
{{- end -}}
{{- range $name, $value := index . 1 -}}
{{- $env = append $env (dict "name" $name "value" $value) -}}
{{- end -}}
{{ include "ipam.image" (list $ "controller") }}
{{- with $env }}
env: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
A service account and its rights. Takes a dict of "root", "name", and "annotations" or "isKept", and the
lists of rules "cluster", "own" for the release's namespace, and "events" for the namespace default.
*/}}
{{- define "ipam.rights" -}}
{{- $namespace := quote .root.Release.Namespace -}}
{{- $more := "" -}}
{{- with .annotations }}{{ $more = printf ", annotations: %s" (toJson .) }}{{ end -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .name }}, namespace: {{ $namespace }}{{ $more }}{{ if .isKept }}, annotations: {{ include "ipam.kept" .root | fromYaml | toJson }}{{ end }}}
{{- $roles := list
  (list "ClusterRole" .name "" .cluster)
  (list "Role" .name (printf ", namespace: %s" $namespace) .own)
  (list "Role" (printf "%s-events" .name) ", namespace: default" .events) }}
{{- range $role := $roles }}
{{- with index $role 3 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index $role 0 }}
metadata: {name: {{ index $role 1 }}{{ index $role 2 }}{{ $more }}}
rules:
  {{- range . }}
  - {{ . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index $role 0 }}Binding
metadata: {name: {{ index $role 1 }}{{ index $role 2 }}{{ $more }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index $role 0 }}, name: {{ index $role 1 }}}
subjects: [{kind: ServiceAccount, name: {{ $.name }}, namespace: {{ $namespace }}}]
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list of an affinity and labels. Gives, as JSON, that affinity without the nodes that have all those labels. */}}
{{- define "ipam.excluding" -}}
{{- $affinity := deepCopy (index . 0) -}}
{{- $labels := index . 1 -}}
{{- $terms := list -}}
{{- range $term := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list dict) $affinity -}}
{{- range $key, $value := $labels -}}
{{- $lacks := dict "key" $key "operator" "NotIn" "values" (list $value) -}}
{{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (append ($term.matchExpressions | default list) $lacks)) -}}
{{- end -}}
{{- end -}}
{{- $required := dict "nodeSelectorTerms" $terms -}}
{{- set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) "requiredDuringSchedulingIgnoredDuringExecution" $required) | toJson -}}
{{- end }}

{{/* The annotations of what a rollback, or a prune by Argo CD or Flux, must not take from a range in use. The uninstall's hook deletes it. */}}
{{- define "ipam.kept" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}
