{{- if ne .Release.Namespace "kube-system" -}}
# Outside kube-system, GKE makes no pod of these priority classes unless a quota names them.
apiVersion: v1
kind: ResourceQuota
metadata: {name: ipam-critical-pods, namespace: {{ quote .Release.Namespace }}}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
