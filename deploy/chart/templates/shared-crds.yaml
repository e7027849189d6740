{{- include "ipam.defaults" . -}}
{{- if .Values.sharedRanges.enabled -}}
{{- $text := `{type: string, maxLength: 4096}` -}}
{{- $address := `{type: string, maxLength: 45, anyOf: [{format: ipv4}, {format: ipv6}]}` -}}
{{- $rangeName := `{type: string, maxLength: 63, pattern: "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"}` -}}
{{- $time := `{type: string, format: date-time, pattern: "^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\\.[0-9]+)?Z$"}` -}}
{{- $request := `{type: string, maxLength: 64, pattern: "^[a-z0-9-]+$"}` -}}
{{- $duration := `{x-kubernetes-int-or-string: true, minimum: 0, pattern: "^([0-9]+|([0-9]+(\\.[0-9]+)?(ms|s|m|h))+)$"}` -}}
{{- $addresses := `{type: array, maxItems: 4096, items: {type: string, maxLength: 49, pattern: "^[0-9a-fA-F.:]+(/[0-9]+)?$"}}` -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ipamranges.ipam-local.dev}
spec:
  group: ipam-local.dev
  scope: Cluster
  names: {kind: IPAMRange, listKind: IPAMRangeList, plural: ipamranges, singular: ipamrange}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Capacity, type: string, jsonPath: .status.capacity}
        - {name: Used, type: integer, jsonPath: .status.used}
        - {name: Spare, type: integer, jsonPath: .status.spare}
        - {name: Cooling, type: integer, jsonPath: .status.cooling}
        - {name: Free, type: string, jsonPath: .status.free}
        - {name: Stranded, type: integer, jsonPath: .status.stranded}
        - {name: Whereabouts, type: integer, jsonPath: .status.whereabouts}
        - {name: Ready, type: boolean, jsonPath: .status.ready}
        - {name: Message, type: string, jsonPath: .status.message}
        - {name: Set-aside, type: integer, jsonPath: .status.setAside, priority: 1}
        - {name: Outside, type: integer, jsonPath: .status.outside, priority: 1}
        - {name: Conflicts, type: integer, jsonPath: .status.conflicts, priority: 1}
      schema:
        openAPIV3Schema:
          description: Addresses that all nodes share. A network uses it with the key ipam.sharedRange.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object, properties: {name: {{ $rangeName }}}}
            spec:
              type: object
              required: [ranges]
              properties:
                ranges:
                  description: The range sets. A pod gets one address from each.
                  type: array
                  minItems: 1
                  maxItems: 16
                  items:
                    type: array
                    minItems: 1
                    maxItems: 64
                    items:
                      type: object
                      required: [subnet]
                      properties:
                        subnet:
                          type: string
                          maxLength: 49
                          x-kubernetes-validations:
                            - rule: isCIDR(self) && cidr(self) == cidr(self).masked()
                              message: want a subnet with no host bits set, such as 10.0.0.0/24
                        rangeStart: {{ $address }}
                        rangeEnd: {{ $address }}
                        gateway:
                          description: The subnet's first address, unless it is given. With none, no address is kept back.
                          type: string
                          maxLength: 45
                          x-kubernetes-validations:
                            - {rule: 'self == "none" || isIP(self)', message: 'want an address, or "none"'}
                exclude: {{ $addresses }}
                requestOnly: {{ $addresses }}
                cooldown: {{ $duration }}
                sticky: {{ $duration }}
                fenceDeletedNodes:
                  description: Whether the deletion of a Node proves that its machine is gone.
                  type: boolean
                whereabouts:
                  description: With this, whereabouts can serve the same addresses.
                  type: object
                  properties:
                    namespace: {type: string, default: kube-system, minLength: 1, maxLength: 63, description: That of its IPPools.}
                    networkName: {type: string, default: "", maxLength: 200, description: Its key network_name.}
            status:
              description: The counts are those of the range set that will run out first.
              type: object
              properties:
                observedGeneration: {type: integer}
                ready: {type: boolean, description: Whether new leases are made.}
                message: {type: string, description: "Why they are not, or else the first warning."}
                warnings: {type: array, items: {type: string}}
                capacity: {type: string}
                free: {type: string}
                used: {type: integer}
                spare: {type: integer}
                cooling: {type: integer}
                setAside: {type: integer, description: Kept for a pod's name.}
                stranded: {type: integer, description: Leased to nodes that await a fence.}
                whereabouts: {type: integer, description: Allocated by whereabouts.}
                unguarded: {type: integer, description: Leases that lack a placeholder in whereabouts' pools.}
                outside: {type: integer, description: "Leases of addresses that are given only on request, or no longer."}
                conflicts: {type: integer, description: Addresses with two holders.}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ipamleases.ipam-local.dev}
spec:
  group: ipam-local.dev
  scope: Cluster
  names: {kind: IPAMLease, listKind: IPAMLeaseList, plural: ipamleases, singular: ipamlease}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      selectableFields: [{jsonPath: .spec.node}, {jsonPath: .spec.range}]
      additionalPrinterColumns:
        - {name: Address, type: string, jsonPath: .spec.address}
        - {name: Range, type: string, jsonPath: .spec.range}
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Network, type: string, jsonPath: .spec.network, priority: 1}
        - {name: Follows, type: string, jsonPath: .spec.pod, priority: 1}
      schema:
        openAPIV3Schema:
          description: One address, lent to one network on one boot of one node. To free a dead node's, fence the node.
          type: object
          required: [spec, status]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [range, address, node, boot, network, request]
              x-kubernetes-validations:
                - message: a lease is never reassigned
                  rule: >-
                    self.range == oldSelf.range && self.address == oldSelf.address && self.node == oldSelf.node &&
                    self.boot == oldSelf.boot && self.network == oldSelf.network && self.request == oldSelf.request
              properties:
                range: {{ $rangeName }}
                address: {{ $address }}
                node: {{ $text }}
                nodeUID: {{ $text }}
                boot: {{ $text }}
                machine: {{ $text }}
                network: {{ $text }}
                dataDir: {{ $text }}
                request: {{ $request }}
                pod: {type: string, description: NAMESPACE/NAME/INTERFACE of the pod that the address follows.}
                fenced: {type: boolean, description: An admin's word that the boot has ended.}
                adopted:
                  description: The pods that got the address from another IPAM.
                  type: array
                  items:
                    type: object
                    properties: {namespace: {type: string}, name: {type: string}, uid: {type: string}, node: {type: string}}
            status:
              type: object
              properties:
                state: {type: string, enum: [Used, Spare, Cooling, SetAside, Stranded, Conflict]}
                recall:
                  description: Set once the node has been asked to return it.
                  type: object
                  properties: {at: {{ $time }}, evenIfCooling: {type: boolean}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ipamrequests.ipam-local.dev}
spec:
  group: ipam-local.dev
  scope: Cluster
  names: {kind: IPAMRequest, listKind: IPAMRequestList, plural: ipamrequests, singular: ipamrequest}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: What one node asks for, returns and has to spare. Only its ipam-leaser and ipam-monitor use it.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              x-kubernetes-map-type: atomic
              required: [boot]
              properties:
                boot: {{ $text }}
                machine: {{ $text }}
                ranges: {type: array, items: {{ $rangeName }}}
                open:
                  type: array
                  items:
                    type: object
                    required: [id, range, network, since]
                    properties:
                      id: {{ $request }}
                      range: {{ $rangeName }}
                      network: {{ $text }}
                      dataDir: {{ $text }}
                      addresses: {type: array, items: {{ $address }}}
                      pod: {{ $text }}
                      since: {{ $time }}
                      spare: {type: boolean}
                returns:
                  type: array
                  items: {type: object, properties: {range: {{ $rangeName }}, address: {{ $address }}, uid: {{ $text }}}}
                idle:
                  type: array
                  items:
                    type: object
                    properties: {range: {{ $rangeName }}, address: {{ $address }}, state: {type: string, enum: [Spare, Cooling, SetAside]}}
            status:
              type: object
              x-kubernetes-map-type: atomic
              properties:
                answers:
                  type: array
                  items: {type: object, properties: {id: {type: string}, outcome: {type: string}, message: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ipamstickyaddresses.ipam-local.dev}
spec:
  group: ipam-local.dev
  scope: Cluster
  names: {kind: IPAMStickyAddress, listKind: IPAMStickyAddressList, plural: ipamstickyaddresses, singular: ipamstickyaddress}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Address, type: string, jsonPath: .spec.address}
        - {name: Range, type: string, jsonPath: .spec.range}
        - {name: Pod, type: string, jsonPath: .spec.pod}
        - {name: Until, type: string, jsonPath: .spec.until}
      schema:
        openAPIV3Schema:
          description: Whose address this is, on a sticky range.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [range, address, pod]
              properties:
                range: {{ $rangeName }}
                address: {{ $address }}
                pod: {type: string, description: NAMESPACE/NAME/INTERFACE.}
                until: {{ $time }}
{{- end }}
