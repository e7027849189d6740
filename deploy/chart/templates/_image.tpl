{{/* Takes a list of the chart's context and an image's name. */}}
{{- define "ipam.image" -}}
{{- $ := index . 0 -}}
image: {{ printf "%s/%s:%s" (trimSuffix "/" $.Values.image.repository) (index . 1) ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
{{- end }}
