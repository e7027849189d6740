{{/*
Gives each value that is missing or null its default, and refuses what the schema cannot. `helm upgrade
--reuse-values` drops a newer chart's values.yaml, so the defaults come from its copy, defaults.yaml.
*/}}
{{- define "ipam.defaults" -}}
{{- include "ipam.fill" (list .Values (.Files.Get "defaults.yaml" | fromYaml)) -}}
{{- with .Values -}}
{{- if and (or .canary.mode .canary.pluginDefaults) (not .canary.nodeSelector) -}}
{{- fail "canary.mode and canary.pluginDefaults need canary.nodeSelector, or the canary would be every node" -}}
{{- end -}}
{{- include "ipam.checkDefaults" (list "pluginDefaults" .pluginDefaults) -}}
{{- include "ipam.checkDefaults" (list "canary.pluginDefaults" .canary.pluginDefaults) -}}
{{- if eq .mode "leave" -}}
{{- $_ := set .canary "mode" "" -}}
{{- end -}}
{{- if .sharedRanges.enabled -}}
{{- if not (and .agent.enabled .monitor.enabled) -}}
{{- fail "sharedRanges.enabled needs agent.enabled and monitor.enabled" -}}
{{- else if or (not (has .mode (list "collect" "replace" "leave"))) (eq .canary.mode "observe") -}}
{{- fail "sharedRanges.enabled needs the mode collect or replace on every node, since only a collector returns the addresses of lost DELs" -}}
{{- end -}}
{{- end -}}
{{- $taken := append (ternary (list 10380 10381) list .controller.enabled) (int .agent.port) -}}
{{- if and .agent.enabled .monitor.enabled (or (has (int .monitor.port) $taken) (has (int (add1 .monitor.port)) $taken)) -}}
{{- fail "monitor.port or the port after it is the agent's or the controller's, and they share a node; choose another" -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "ipam.fill" -}}
{{- $values := index . 0 -}}
{{- range $key, $default := index . 1 -}}
{{- if kindIs "invalid" (index $values $key) -}}
{{- $_ := set $values $key $default -}}
{{- else if and (kindIs "map" $default) (ne $key "resources") -}}
{{- include "ipam.fill" (list (index $values $key) $default) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "ipam.checkDefaults" -}}
{{- $key := index . 0 -}}
{{- with index . 1 -}}
{{- if hasKey . "history" -}}
{{- $units := dict "" 1 "k" 1000 "K" 1000 "M" 1000000 "G" 1000000000 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 -}}
{{- $text := toJson .history | trimAll "\"" -}}
{{- $size := mulf (regexFind "^[0-9.]+" $text) (get $units (regexFind "[kKMG]i?" $text)) -}}
{{- if or (and (gt $size 0.0) (lt $size 65536.0)) (gt $size 4294967296.0) -}}
{{- fail (printf "%s.history must be from 64KiB to 4GiB, or 0" $key) -}}
{{- end -}}
{{- end -}}
{{- range $name, $network := .networks -}}
{{- include "ipam.checkDefaults" (list (printf "%s.networks.%s" $key $name) $network) -}}
{{- end -}}
{{- end -}}
{{- end }}
