---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: ipamrequests.ipam-local.dev
spec:
  group: ipam-local.dev
  names:
    kind: IPAMRequest
    listKind: IPAMRequestList
    plural: ipamrequests
    singular: ipamrequest
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: IPAMRequest is all that one node says of shared ranges. It has
          the node's name, and is the only object that its leaser may write.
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
            description: Spec is what the node holds, asks for and returns.
            properties:
              boot:
                description: Boot is the kernel's boot ID.
                maxLength: 4096
                type: string
              earlierNames:
                description: EarlierNames are those that the node has had during this
                  boot.
                items:
                  type: string
                type: array
              idle:
                description: Idle is how a leaser of release 1.1 names the leases
                  that no pod has.
                items:
                  description: Idle is a lease that no pod has.
                  properties:
                    address:
                      description: Address is one of that range's.
                      maxLength: 45
                      pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$
                      type: string
                    range:
                      description: Range is the name of the IPAMRange.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                      type: string
                    state:
                      description: State is Spare, Cooling or SetAside.
                      enum:
                      - Used
                      - Spare
                      - Cooling
                      - SetAside
                      - Occupied
                      - Stranded
                      - Conflict
                      type: string
                  required:
                  - address
                  - range
                  - state
                  type: object
                type: array
              listsLeases:
                description: ListsLeases is set by a leaser that fills in networks
                  and rollCalls. One of release 1.1 does not.
                type: boolean
              machine:
                description: Machine is the same for every boot of one machine. It
                  is empty if nothing tells this machine from another.
                type: string
              networks:
                description: Networks has every lease that the node holds.
                items:
                  description: NetworkList is the leases that a node holds for one
                    network.
                  properties:
                    dataDir:
                      description: DataDir is where the node keeps the network's reservations.
                      type: string
                    leases:
                      description: Leases are in the order of their addresses.
                      items:
                        description: ListedLease is a lease as its node sees it. It
                          has all that the monitor needs to make the lease again.
                        properties:
                          address:
                            description: Address is the leased one.
                            maxLength: 45
                            pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$
                            type: string
                          occupant:
                            description: Occupant is the MAC address of something
                              else on the link that answers for the address.
                            maxLength: 64
                            type: string
                          oldMask:
                            description: OldMask is the length of the pod's mask,
                              if the range has had another subnet since the pod started.
                            type: integer
                          owner:
                            description: Owner is the pod's name or the virtual machine
                              that the address is kept for.
                            type: string
                          pod:
                            description: Pod has the address. Its UID and its interface
                              are given only if it may be a virtual machine's.
                            properties:
                              interface:
                                description: Interface is the name that the address's
                                  interface has inside the pod.
                                type: string
                              name:
                                description: Name is the pod's.
                                type: string
                              namespace:
                                description: Namespace is empty for a container outside
                                  Kubernetes.
                                type: string
                              uid:
                                description: UID is empty if the runtime passes none.
                                type: string
                            type: object
                          request:
                            description: Request is the one that the lease answered.
                            maxLength: 64
                            pattern: ^[a-z0-9-]+$
                            type: string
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
                          unconfirmed:
                            description: Unconfirmed is set while an address that
                              has an owner is being checked, so that no pod has had
                              it yet.
                            type: boolean
                          vmi:
                            description: VMI is the UID of the VirtualMachineInstance
                              that the pod is of.
                            type: string
                        required:
                        - address
                        - request
                        - state
                        type: object
                      type: array
                    network:
                      description: Name is that of the CNI network.
                      maxLength: 4096
                      type: string
                    nextHops:
                      description: NextHops are the routers that the network's routes
                        name. They go only to a pod that asks for them.
                      items:
                        maxLength: 45
                        pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$
                        type: string
                      type: array
                    range:
                      description: Range is the name of the IPAMRange.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                      type: string
                    unprobed:
                      description: Unprobed says why the link cannot be asked on this
                        node.
                      type: string
                  required:
                  - network
                  - range
                  type: object
                type: array
              open:
                description: Open are the requests that await addresses.
                items:
                  description: Ask is an open request for one address from every range
                    set.
                  properties:
                    addresses:
                      description: Addresses are those that the pod asks for.
                      items:
                        maxLength: 45
                        pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$
                        type: string
                      type: array
                    dataDir:
                      description: DataDir is where the node keeps the network's reservations.
                      type: string
                    for:
                      description: For is the pod that waits.
                      properties:
                        interface:
                          description: Interface is the name that the address's interface
                            has inside the pod.
                          type: string
                        name:
                          description: Name is the pod's.
                          type: string
                        namespace:
                          description: Namespace is empty for a container outside
                            Kubernetes.
                          type: string
                        uid:
                          description: UID is empty if the runtime passes none.
                          type: string
                      type: object
                    id:
                      description: ID names the request. Once it is closed, it is
                        never opened again.
                      maxLength: 64
                      pattern: ^[a-z0-9-]+$
                      type: string
                    network:
                      description: Name is that of the CNI network.
                      maxLength: 4096
                      type: string
                    pod:
                      description: Owner is the pod's name, if the range is sticky
                        and that name may come back.
                      type: string
                    range:
                      description: Range is the name of the IPAMRange.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                      type: string
                    since:
                      description: Since is when it began to wait. The oldest is served
                        first.
                      format: date-time
                      pattern: ^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?Z$
                      type: string
                    spare:
                      description: Spare is set if no pod waits.
                      type: boolean
                  required:
                  - id
                  - network
                  - range
                  - since
                  type: object
                type: array
              ranges:
                description: Ranges are those that the node's plugin knows.
                items:
                  description: RangeName is the name of an IPAMRange.
                  maxLength: 63
                  pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                  type: string
                type: array
              returns:
                description: Returns are leases that the node does not hold, and will
                  never take.
                items:
                  description: Return tells the monitor that a node no longer has
                    a lease.
                  properties:
                    address:
                      description: Address is one of that range's.
                      maxLength: 45
                      pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$
                      type: string
                    cooledAt:
                      description: CooledAt is when the address will have cooled.
                        The cluster withholds it until then.
                      format: date-time
                      pattern: ^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?Z$
                      type: string
                    range:
                      description: Range is the name of the IPAMRange.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                      type: string
                    request:
                      description: Request names the hold, so that an old return cannot
                        drop a newer one of the same node.
                      maxLength: 64
                      pattern: ^[a-z0-9-]+$
                      type: string
                    uid:
                      description: UID is the lease's.
                      type: string
                    wasUsed:
                      description: WasUsed is set if a pod had the address lately,
                        so that a switch may still answer for it.
                      type: boolean
                  required:
                  - address
                  - range
                  - uid
                  type: object
                type: array
              rollCalls:
                description: RollCalls are the names of those that this answers.
                items:
                  type: string
                type: array
            required:
            - boot
            type: object
            x-kubernetes-map-type: atomic
          status:
            description: Status has what the monitor says of the requests that it
              has not served.
            properties:
              answers:
                description: Answers say why requests wait, or are refused.
                items:
                  description: Answer is that to one request.
                  properties:
                    id:
                      description: ID is the request's.
                      maxLength: 64
                      pattern: ^[a-z0-9-]+$
                      type: string
                    message:
                      description: Message is the reason, which the pod's Event shows.
                      type: string
                    outcome:
                      description: Outcome is Waiting, or says why the request is
                        refused.
                      type: string
                  required:
                  - id
                  type: object
                type: array
            type: object
            x-kubernetes-map-type: atomic
        type: object
    served: true
    storage: true
    subresources:
      status: {}
