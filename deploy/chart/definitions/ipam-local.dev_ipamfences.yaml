---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: ipamfences.ipam-local.dev
spec:
  group: ipam-local.dev
  names:
    kind: IPAMFence
    listKind: IPAMFenceList
    plural: ipamfences
    singular: ipamfence
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .spec.boot
      name: Boot
      type: string
    - jsonPath: .spec.reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          IPAMFence says that one boot of a node has ended, so that its addresses may go to others. If one of its pods still runs, two pods
          will have one address. So the monitor calls the node first, and deletes the fence if that boot answers or a Ready Node names it.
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
            description: Spec names the boot.
            properties:
              boot:
                description: ID is the kernel's boot ID, as the node's leases have
                  it.
                maxLength: 4096
                type: string
              node:
                description: Node is the node's name.
                maxLength: 4096
                type: string
              reason:
                default: Admin
                description: Reason says how.
                enum:
                - Admin
                - OutOfService
                - Rebooted
                - Renamed
                - Karpenter
                type: string
            required:
            - boot
            - node
            type: object
            x-kubernetes-validations:
            - message: a fence is never changed
              rule: self == oldSelf
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources: {}
