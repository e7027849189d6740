---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.23.0
  name: ipamranges.ipam-local.dev
spec:
  group: ipam-local.dev
  names:
    kind: IPAMRange
    listKind: IPAMRangeList
    plural: ipamranges
    singular: ipamrange
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.capacity
      name: Capacity
      type: string
    - jsonPath: .status.used
      name: Used
      type: integer
    - jsonPath: .status.spare
      name: Spare
      type: integer
    - jsonPath: .status.cooling
      name: Cooling
      type: integer
    - jsonPath: .status.free
      name: Free
      type: string
    - jsonPath: .status.stranded
      name: Stranded
      type: integer
    - jsonPath: .status.whereabouts
      name: Whereabouts
      type: integer
    - jsonPath: .status.ready
      name: Ready
      type: boolean
    - jsonPath: .status.message
      name: Message
      type: string
    - jsonPath: .status.setAside
      name: Set-aside
      priority: 1
      type: integer
    - jsonPath: .status.outside
      name: Outside
      priority: 1
      type: integer
    - jsonPath: .status.conflicts
      name: Conflicts
      priority: 1
      type: integer
    - jsonPath: .status.occupied
      name: Occupied
      priority: 1
      type: integer
    - jsonPath: .status.stoppedVMs
      name: Stopped-VMs
      priority: 1
      type: integer
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: IPAMRange is addresses that all nodes share. A network uses it
          with the key ipam.sharedRange.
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
            description: Spec says which addresses it has, and who may have them.
            properties:
              cooldown:
                anyOf:
                - type: integer
                - type: string
                description: Cooldown is how long a freed address is withheld, such
                  as 30s, which is the default.
                pattern: ^([0-9]+|([0-9]+(\.[0-9]+)?(ms|s|m|h))+|[0-9]+(\.[0-9]+)?d)$
                x-kubernetes-int-or-string: true
              exclude:
                description: Exclude has addresses and CIDRs that no pod gets.
                items:
                  description: AddressOrCIDR is an address, or a block of them.
                  maxLength: 49
                  pattern: ^[0-9a-fA-F.:]+(/[0-9]+)?$
                  type: string
                maxItems: 4096
                type: array
              fenceDeletedNodes:
                description: FenceDeletedNodes says that the deletion of a Node proves
                  that its machine is gone.
                type: boolean
              link:
                description: Link is any name for the network's link. Two ranges may
                  give the same address only if both name a link, and the names differ.
                maxLength: 63
                type: string
              namespaceSelector:
                description: NamespaceSelector says whose pods get addresses. Without
                  it, those of every namespace do.
                properties:
                  matchExpressions:
                    description: MatchExpressions are further tests that its labels
                      must all pass.
                    items:
                      description: LabelTest is about one label.
                      properties:
                        key:
                          description: Key is the label's name.
                          maxLength: 317
                          type: string
                          x-kubernetes-validations:
                          - message: it is no label's name
                            rule: '!format.qualifiedName().validate(self).hasValue()'
                        operator:
                          description: Operator is In, NotIn, Exists or DoesNotExist.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: Values are those that In and NotIn compare
                            with.
                          items:
                            description: LabelValue is a label's value.
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 256
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators
                          take none
                        rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                          && size(self.values) > 0)
                    maxItems: 16
                    type: array
                  matchLabels:
                    additionalProperties:
                      description: LabelValue is a label's value.
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                    description: MatchLabels are labels that the object must have.
                    maxProperties: 8
                    type: object
                    x-kubernetes-validations:
                    - message: a key is no label's name
                      rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                type: object
              probe:
                description: Probe is whether a node asks the link about an address
                  before a pod gets it. The default is true.
                type: boolean
              ranges:
                description: Ranges are the range sets. A pod gets one address from
                  each.
                items:
                  description: RangeSet is ranges of one family.
                  items:
                    description: Range is the part of a subnet that is handed out.
                    properties:
                      gateway:
                        description: Gateway is the subnet's first address, unless
                          it is given. With none, no address is kept back.
                        maxLength: 45
                        type: string
                        x-kubernetes-validations:
                        - message: want an address, or none
                          rule: self == 'none' || isIP(self)
                      nodeSelector:
                        additionalProperties:
                          description: LabelValue is a label's value.
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          type: string
                        description: NodeSelector has the labels of the nodes that
                          draw on this range. Without it, all do.
                        maxProperties: 8
                        type: object
                        x-kubernetes-validations:
                        - message: a key is no label's name
                          rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                      rangeEnd:
                        description: RangeEnd is the last address to hand out. The
                          default is the subnet's last host.
                        maxLength: 45
                        type: string
                        x-kubernetes-validations:
                        - message: want an address
                          rule: isIP(self)
                      rangeStart:
                        description: RangeStart is the first address to hand out.
                          The default is the subnet's first host.
                        maxLength: 45
                        type: string
                        x-kubernetes-validations:
                        - message: want an address
                          rule: isIP(self)
                      subnet:
                        description: Subnet is a CIDR, and gives a pod its mask.
                        maxLength: 49
                        type: string
                        x-kubernetes-validations:
                        - message: want a subnet with no host bits set, such as 10.0.0.0/24
                          rule: isCIDR(self) && cidr(self) == cidr(self).masked()
                    required:
                    - subnet
                    type: object
                  maxItems: 64
                  minItems: 1
                  type: array
                maxItems: 16
                minItems: 1
                type: array
              requestOnly:
                description: RequestOnly has addresses and CIDRs that go only to a
                  pod that asks for them.
                items:
                  description: AddressOrCIDR is an address, or a block of them.
                  maxLength: 49
                  pattern: ^[0-9a-fA-F.:]+(/[0-9]+)?$
                  type: string
                maxItems: 4096
                type: array
              sticky:
                anyOf:
                - type: integer
                - type: string
                description: Sticky is how long an address is kept for its pod's name
                  after the pod has ended, such as 1h or 7d.
                pattern: ^([0-9]+|([0-9]+(\.[0-9]+)?(ms|s|m|h))+|[0-9]+(\.[0-9]+)?d)$
                x-kubernetes-int-or-string: true
              whereabouts:
                description: Whereabouts lets that IPAM serve the same addresses.
                properties:
                  namespace:
                    default: kube-system
                    description: Namespace is that of its IPPools.
                    maxLength: 63
                    minLength: 1
                    type: string
                  networkName:
                    default: ""
                    description: NetworkName is its key network_name.
                    maxLength: 200
                    type: string
                type: object
            required:
            - ranges
            type: object
          status:
            description: Status is what the monitor has counted and found.
            properties:
              capacity:
                description: Capacity is how many there are. It is a decimal number,
                  which for IPv6 is too large for JSON's.
                type: string
              conditions:
                description: Conditions are Ready, Conflict, Stranded, Full, Overlap,
                  Occupied, Unguarded, OldMask and LinkProbed.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              conflicts:
                description: Conflicts counts the addresses with two holders.
                type: integer
              cooling:
                description: Cooling are withheld for the cooldown.
                type: integer
              echoes:
                description: |-
                  Echoes are addresses that pods have given up within the hour. The link is not asked about
                  them, since a switch may go on answering. They are kept here for the next monitor.
                items:
                  description: Echoes are addresses that were given up at about one
                    time.
                  properties:
                    addresses:
                      description: Addresses are spans, as FIRST-LAST.
                      items:
                        type: string
                      type: array
                    until:
                      description: Until is when the link is asked about them again.
                      format: date-time
                      pattern: ^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?Z$
                      type: string
                  required:
                  - addresses
                  - until
                  type: object
                type: array
              free:
                description: Free is how many nothing has, also as a decimal number.
                type: string
              goneNodes:
                description: GoneNodes are the last few that had addresses of the
                  range and have been deleted. Their history has gone with them.
                items:
                  description: GoneNode is one that has been deleted.
                  properties:
                    name:
                      description: Name is the node's.
                      type: string
                    since:
                      description: Since is when the monitor first missed it.
                      format: date-time
                      type: string
                  required:
                  - name
                  - since
                  type: object
                type: array
              message:
                description: Message says why they are not, or else is the first warning.
                type: string
              observedGeneration:
                description: ObservedGeneration is that of the spec which the monitor
                  has read.
                format: int64
                type: integer
              occupied:
                description: Occupied are those for which something on the link answers.
                type: integer
              outside:
                description: Outside counts the leases of addresses that are given
                  only on request, or no longer.
                type: integer
              podsRead:
                description: PodsRead is the value that the annotation ipam-local.dev/read-pods
                  had when the monitor last leased what the Pods show.
                type: string
              ready:
                description: Ready is whether new leases are made.
                type: boolean
              setAside:
                description: SetAside are kept for a pod's name, or for a stopped
                  virtual machine.
                type: integer
              spare:
                description: Spare are ready on a node for its next pod.
                type: integer
              stoppedVMs:
                description: StoppedVMs are those of the set-aside that no other pod
                  can get.
                type: integer
              stranded:
                description: Stranded are leased to nodes that are out of touch, or
                  that await a fence.
                type: integer
              unguarded:
                description: Unguarded counts the leases that lack a placeholder in
                  one of whereabouts' pools.
                type: integer
              used:
                description: Used are those of pods, of Nodes and routers, and of
                  other ranges on the link.
                type: integer
              vms:
                description: VMs counts the addresses of virtual machines, of every
                  family.
                type: integer
              warnings:
                description: Warnings are the messages of the conditions that need
                  an admin's eye.
                items:
                  type: string
                type: array
              whereabouts:
                description: Whereabouts counts what that IPAM has allocated. Those
                  that are not leased are among the used.
                type: integer
              zones:
                description: Zones has the counts of each nodeSelector, if the spec
                  has any.
                items:
                  description: Zone is the ranges that have one nodeSelector.
                  properties:
                    capacity:
                      description: Capacity is how many there are. It is a decimal
                        number, which for IPv6 is too large for JSON's.
                      type: string
                    cooling:
                      description: Cooling are withheld for the cooldown.
                      type: integer
                    free:
                      description: Free is how many nothing has, also as a decimal
                        number.
                      type: string
                    name:
                      description: Name is the selector, as KEY=VALUE with commas
                        between. It is empty for the ranges that have none.
                      type: string
                    occupied:
                      description: Occupied are those for which something on the link
                        answers.
                      type: integer
                    setAside:
                      description: SetAside are kept for a pod's name, or for a stopped
                        virtual machine.
                      type: integer
                    spare:
                      description: Spare are ready on a node for its next pod.
                      type: integer
                    stoppedVMs:
                      description: StoppedVMs are those of the set-aside that no other
                        pod can get.
                      type: integer
                    stranded:
                      description: Stranded are leased to nodes that are out of touch,
                        or that await a fence.
                      type: integer
                    used:
                      description: Used are those of pods, of Nodes and routers, and
                        of other ranges on the link.
                      type: integer
                  type: object
                type: array
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 63 lower-case letters, digits and
            -
          rule: self.metadata.name.matches('^[a-z0-9-]{1,63}$')
    served: true
    storage: true
    subresources:
      status: {}
