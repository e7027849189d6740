{{- include "ipam.defaults" . -}}
{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ipam-local
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [ipam-agent, ipam-controller, ipam-monitor]}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        # The alerts name the node by this label.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: ipam-local
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.alerts.labels }}
spec:
  {{- $flag := ternary "" (printf "-n %s " .Release.Namespace) (eq .Release.Namespace "kube-system") }}
  {{- .Files.Get "alerts.yaml" | replace "kubectl ipam " (print "kubectl ipam " $flag) | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ipam-local-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge (deepCopy .Values.dashboard.labels) (dict "grafana_dashboard" "1") | toJson }}
data:
  ipam-local.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
