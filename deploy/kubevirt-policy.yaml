# A pod that a VirtualMachineInstance owns can get that machine's address. This lets only KubeVirt make such pods.
# Change the account if KubeVirt is in another namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: ipam-launcher-owners}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
    - name: not-kubevirt
      expression: request.userInfo.username != "system:serviceaccount:kubevirt:kubevirt-controller"
  validations:
    - message: only KubeVirt may give a pod a VirtualMachineInstance as its owner
      expression: >-
        object.metadata.?ownerReferences.orValue([]).all(owner, owner.kind != "VirtualMachineInstance" ||
          (oldObject != null && owner in oldObject.metadata.?ownerReferences.orValue([])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: ipam-launcher-owners}
spec: {policyName: ipam-launcher-owners, validationActions: [Deny]}
