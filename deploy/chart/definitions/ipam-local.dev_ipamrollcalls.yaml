---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: ipamrollcalls.ipam-local.dev
spec:
  group: ipam-local.dev
  names:
    kind: IPAMRollCall
    listKind: IPAMRollCallList
    plural: ipamrollcalls
    singular: ipamrollcall
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          IPAMRollCall asks who is there. Each leaser that it is for writes its name into its IPAMRequest, together with its list of
          leases. That shows that the node's boot is alive, and that the list is not from a restored etcd.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: Spec says whom it is for.
            properties:
              node:
                description: Node is the only one that should answer. Without it,
                  all should.
                type: string
            type: object
        type: object
    served: true
    storage: true
    subresources: {}
