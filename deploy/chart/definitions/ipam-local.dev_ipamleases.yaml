---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: ipamleases.ipam-local.dev
spec:
  group: ipam-local.dev
  names:
    kind: IPAMLease
    listKind: IPAMLeaseList
    plural: ipamleases
    singular: ipamlease
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.range
      name: Range
      type: string
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.usedBy
      name: Used-by
      type: string
    - jsonPath: .spec.network
      name: Network
      priority: 1
      type: string
    - jsonPath: .spec.pod
      name: Follows
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: IPAMLease lends one address to one network on one boot of one
          node. To free a dead node's, fence the node.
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
            description: Spec says who holds the address.
            properties:
              address:
                description: Address is one of that range's.
                maxLength: 45
                pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$
                type: string
              adopted:
                description: Adopted are the pods that were found with the address
                  and no lease. The lease lasts while one of them has it.
                items:
                  description: AdoptedPod has an address that it got from another
                    IPAM, or whose lease was lost.
                  properties:
                    definition:
                      description: |-
                        Definition is NAMESPACE/NAME of the NetworkAttachmentDefinition on which it has the address. It is kept
                        only while that may be on another link, so that the pod stops counting once the range names its own.
                      type: string
                    inGuest:
                      description: InGuest is set if the pod's virtual machine has
                        the address, and the pod itself has another.
                      type: boolean
                    interface:
                      description: Interface is the name that the address's interface
                        has inside the pod.
                      type: string
                    name:
                      description: Name is the pod's.
                      type: string
                    namespace:
                      description: Namespace is empty for a container outside Kubernetes.
                      type: string
                    node:
                      description: Node is the one that it runs on.
                      type: string
                    sandbox:
                      description: Sandbox is the container ID in whereabouts' entry
                        for the address, if there is one.
                      type: string
                    uid:
                      description: UID is empty if the runtime passes none.
                      type: string
                  type: object
                type: array
              boot:
                description: Boot is the kernel's boot ID.
                maxLength: 4096
                type: string
              dataDir:
                description: DataDir is where the node keeps the network's reservations.
                type: string
              echoUntil:
                description: EchoUntil is for how long the link is not asked, since
                  a pod has given the address up and a switch may still answer for
                  it.
                format: date-time
                pattern: ^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?Z$
                type: string
              fenced:
                description: Fenced is how release 1.1 stored a fence. The monitor
                  moves it into an IPAMFence.
                type: boolean
              goesWithNode:
                description: GoesWithNode is set if that Node has Karpenter's finalizer,
                  which goes only once the machine has.
                type: boolean
              isTarget:
                description: IsTarget is set if a virtual machine came to this node
                  by migration.
                type: boolean
              machine:
                description: Machine is the same for every boot of one machine. It
                  is empty if nothing tells this machine from another.
                type: string
              network:
                description: Network is the name of the CNI network.
                maxLength: 4096
                type: string
              node:
                description: Node is the node's name.
                maxLength: 4096
                type: string
              nodeUID:
                description: NodeUID is that of its Node when the lease was made.
                type: string
              pod:
                description: 'Owner is whose the address is: NAMESPACE/NAME/INTERFACE
                  of a pod, or with "vm:" before it, of a virtual machine.'
                type: string
              range:
                description: Range is the name of the IPAMRange.
                maxLength: 63
                pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                type: string
              request:
                description: Request is the node's request that the lease answers.
                maxLength: 64
                pattern: ^[a-z0-9-]+$
                type: string
              targets:
                description: 'Targets are further holders: the nodes to which a virtual
                  machine is migrating, the oldest first.'
                items:
                  description: Holder is one network on one boot of one node.
                  properties:
                    boot:
                      description: Boot is the kernel's boot ID.
                      maxLength: 4096
                      type: string
                    dataDir:
                      description: DataDir is where the node keeps the network's reservations.
                      type: string
                    goesWithNode:
                      description: GoesWithNode is set if that Node has Karpenter's
                        finalizer, which goes only once the machine has.
                      type: boolean
                    isTarget:
                      description: IsTarget is set if a virtual machine came to this
                        node by migration.
                      type: boolean
                    machine:
                      description: Machine is the same for every boot of one machine.
                        It is empty if nothing tells this machine from another.
                      type: string
                    network:
                      description: Network is the name of the CNI network.
                      maxLength: 4096
                      type: string
                    node:
                      description: Node is the node's name.
                      maxLength: 4096
                      type: string
                    nodeUID:
                      description: NodeUID is that of its Node when the lease was
                        made.
                      type: string
                    request:
                      description: Request is the node's request that the lease answers.
                      maxLength: 64
                      pattern: ^[a-z0-9-]+$
                      type: string
                  required:
                  - boot
                  - network
                  - node
                  - request
                  type: object
                maxItems: 8
                type: array
              vmi:
                description: VMI is the UID of the VirtualMachineInstance whose pods
                  the holders have.
                type: string
            required:
            - address
            - boot
            - network
            - node
            - range
            - request
            type: object
            x-kubernetes-validations:
            - message: a lease is never reassigned
              rule: self.range == oldSelf.range && self.address == oldSelf.address
                && ((self.node == oldSelf.node && self.boot == oldSelf.boot && self.network
                == oldSelf.network && self.request == oldSelf.request) || (has(oldSelf.targets)
                && self.node == oldSelf.targets[0].node && self.request == oldSelf.targets[0].request))
          status:
            description: Status is for people, but for the recall.
            properties:
              recall:
                description: Recall is set once the node has been asked to return
                  the address.
                properties:
                  at:
                    description: At is when the monitor asked.
                    format: date-time
                    pattern: ^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?Z$
                    type: string
                  evenIfCooling:
                    description: EvenIfCooling is for a pod that asks for this very
                      address.
                    type: boolean
                type: object
              state:
                description: State is what the address is doing.
                enum:
                - Used
                - Spare
                - Cooling
                - SetAside
                - Occupied
                - Stranded
                - Conflict
                type: string
              usedBy:
                description: UsedBy names the pod, the virtual machine with its nodes,
                  or the MAC address of the device that has the address.
                type: string
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.node
    - jsonPath: .spec.range
    served: true
    storage: true
    subresources: {}
