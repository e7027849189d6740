---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: ipamstickyaddresses.ipam-local.dev
spec:
  group: ipam-local.dev
  names:
    kind: IPAMStickyAddress
    listKind: IPAMStickyAddressList
    plural: ipamstickyaddresses
    singular: ipamstickyaddress
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.range
      name: Range
      type: string
    - jsonPath: .spec.pod
      name: Pod
      type: string
    - jsonPath: .spec.until
      name: Until
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          IPAMStickyAddress remembers whose an address is, also while no node has a lease for it. It has the lease's name.
          Delete a stopped virtual machine's to let its address go.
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
            description: Spec names the address and its owner.
            properties:
              address:
                description: Address is one of that range's.
                maxLength: 45
                pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$
                type: string
              pod:
                description: Owner is NAMESPACE/NAME/INTERFACE of a pod, or with "vm:"
                  before it, of a virtual machine.
                type: string
              range:
                description: Range is the name of the IPAMRange.
                maxLength: 63
                pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                type: string
              until:
                description: Until is when the address is let go. It is not set while
                  the pod runs, or the virtual machine exists.
                format: date-time
                pattern: ^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?Z$
                type: string
            required:
            - address
            - pod
            - range
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources: {}
