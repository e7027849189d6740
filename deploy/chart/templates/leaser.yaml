{{- include "ipam.defaults" . -}}
{{- if .Values.sharedRanges.enabled -}}
{{- /* `helm template` knows no cluster, and assumes the version that Helm was built with. */ -}}
{{- if and (lookup "v1" "Namespace" "" "kube-system") (semverCompare "<1.32.0-0" .Capabilities.KubeVersion.Version) -}}
{{- fail (printf "sharedRanges.enabled needs Kubernetes 1.32, and this is %s" .Capabilities.KubeVersion.Version) -}}
{{- end -}}
{{- /* The account is kept, since a DaemonSet that is rolled back to a template with none goes on naming it. */ -}}
{{- include "ipam.rights" (dict "root" $ "name" "ipam-leaser" "isKept" true "cluster" (list
  `{apiGroups: [""], resources: [nodes], verbs: [list, watch]}`
  `{apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamranges, ipamrollcalls], verbs: [list, watch]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamleases], verbs: [get, list, watch]}`
  `{apiGroups: [ipam-local.dev], resources: [ipamrequests], verbs: [list, watch, create, update]}`)) }}
---
# All leasers have one service account, but a pod's token also names its node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: ipam-leaser}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [ipam-local.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [ipamrequests]}
  matchConditions:
    - name: leaser
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:ipam-leaser"
  validations:
    - expression: object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: a leaser may write only the IPAMRequest of the node that its pod is on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: ipam-leaser}
spec: {policyName: ipam-leaser, validationActions: [Deny]}
{{- else if lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "ipamranges.ipam-local.dev" -}}
{{- with (lookup "ipam-local.dev/v1alpha1" "IPAMRange" "" "").items -}}
{{- fail (printf "turning sharedRanges.enabled off would leave nobody to serve the IPAMRange %s; first run: kubectl delete ipamranges --all" (first .).metadata.name) -}}
{{- end -}}
{{- end }}
