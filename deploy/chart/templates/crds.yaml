{{- include "ipam.defaults" . -}}
{{- /* These are not in crds/, since Helm never adds or updates what is there on an upgrade. `make generate` writes definitions/. */ -}}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $isShared := ne $crd.spec.names.kind "IPAMNode" }}
{{- if ternary $.Values.sharedRanges.enabled (and $.Values.agent.enabled $.Values.monitor.enabled) $isShared }}
{{- $_ := unset $crd.metadata "annotations" }}
{{- if $isShared }}
{{- $_ := set $crd.metadata "annotations" (include "ipam.kept" $ | fromYaml) }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
