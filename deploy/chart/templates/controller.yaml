{{- include "ipam.defaults" . -}}
{{- with .Values.controller -}}
{{- if .enabled -}}
{{- if not (or .pools .clusterCIDRs (has "--ipv6-source=ec2-prefix" .extraArgs)) -}}
{{- fail "set controller.pools or controller.clusterCIDRs, as in --set 'controller.clusterCIDRs={10.244.0.0/16}'" -}}
{{- end -}}
{{- $names := list -}}
{{- range $i, $pool := .pools -}}
{{- if has .name $names }}{{ fail (printf "controller.pools[%d].name: another pool is called %s" $i .name) }}{{ end -}}
{{- $names = append $names .name -}}
{{- if and (eq (len .cidrs) 2) (eq (contains ":" (first .cidrs)) (contains ":" (last .cidrs))) -}}
{{- fail (printf "controller.pools[%d].cidrs: both are of one family; give each a pool of its own" $i) -}}
{{- end -}}
{{- if and .maskSizes (ne (len .maskSizes) (len .cidrs)) -}}
{{- fail (printf "controller.pools[%d].maskSizes: give one for each CIDR" $i) -}}
{{- end -}}
{{- range $j, $mask := .maskSizes -}}
{{- $cidr := index $pool.cidrs $j -}}
{{- $bits := toString $mask | trimPrefix "/" | atoi -}}
{{- if and (ne (toString $mask) "auto") (or (lt $bits (splitList "/" $cidr | last | atoi)) (and (gt $bits 32) (not (contains ":" $cidr)))) -}}
{{- fail (printf "controller.pools[%d].maskSizes[%d]: /%d does not fit %s" $i $j $bits $cidr) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $pools := dict "pools" .pools | toYaml -}}

{{- /* RBAC cannot limit a create to one name. */ -}}
{{- include "ipam.rights" (dict "root" $ "name" "ipam-controller"
  "cluster" (list `{apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}`)
  "own" (list `{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}`
    `{apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ipam-controller], verbs: [get, update]}`)
  "events" (list `{apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}`)) }}
{{- if .pools }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ipam-controller, namespace: {{ quote $.Release.Namespace }}}
data:
  pools.yaml: |
    {{- nindent 4 $pools }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ipam-controller, namespace: {{ quote $.Release.Namespace }}}
spec:
  replicas: {{ int .replicas }}
  # The host ports keep the replicas on separate nodes, so on a small cluster a rolling
  # update would never end. Running nodes do not need the controller meanwhile.
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: ipam-controller}}
  template:
    metadata:
      {{- /* The controller reads its pools at start, so a change of them must restart it. */}}
      {{- $checksum := ternary (dict "ipam-local.dev/pools" (sha256sum $pools)) dict (not (empty .pools)) }}
      {{- include "ipam.metadata" (list . (dict "app.kubernetes.io/name" "ipam-controller") $checksum) | nindent 6 }}
    spec:
      serviceAccountName: ipam-controller
      {{- include "ipam.placement" (list $ . "any node") | nindent 6 }}
      {{- if .pools }}
      volumes: [{name: pools, configMap: {name: ipam-controller}}]
      {{- end }}
      containers:
        - name: ipam-controller
          {{- include "ipam.unprivileged" (list $ .env) | nindent 10 }}
          ports:
            - {name: metrics, containerPort: 10380}
            - {name: probes, containerPort: 10381}
          livenessProbe: {httpGet: {path: /healthz, port: probes}}
          readinessProbe: {httpGet: {path: /readyz, port: probes}}
          resources: {{ toJson .resources }}
          {{- if .pools }}
          volumeMounts: [{name: pools, mountPath: /etc/ipam-controller, readOnly: true}]
          {{- end }}
          args:
            - --metrics-bind-address=:10380
            - --health-probe-bind-address=:10381
            - --leader-elect-namespace={{ $.Release.Namespace }}
            {{- if .pools }}
            - --pools=/etc/ipam-controller/pools.yaml
            {{- end }}
            {{- with .clusterCIDRs }}
            - --cluster-cidrs={{ join "," . }}
            {{- end }}
            {{- with .serviceCIDRs }}
            - --service-cidrs={{ join "," . }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
{{- end }}
{{- end }}
