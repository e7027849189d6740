{{- include "ipam.defaults" . -}}
{{- if and .Values.agent.enabled .Values.monitor.enabled -}}
{{- $problems := `{type: array, items: {type: object, properties: {code: {type: string}, file: {type: string}, key: {type: string}, message: {type: string}, remedy: {type: string}}}}` -}}
{{- $supply := `{type: string, enum: [available, unknown, cooling, none], description: What a new pod would meet.}` -}}
# This is a template, since Helm never adds or updates what is in crds/ on an upgrade.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ipamnodes.ipam-local.dev}
spec:
  group: ipam-local.dev
  scope: Cluster
  names: {kind: IPAMNode, listKind: IPAMNodeList, plural: ipamnodes, singular: ipamnode}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Usage, type: string, jsonPath: .status.summary.usage}
        - {name: Used, type: integer, jsonPath: .status.summary.used}
        - {name: Free, type: string, jsonPath: .status.summary.free}
        - {name: Leaked, type: integer, jsonPath: .status.summary.leaked}
        - {name: Problems, type: integer, jsonPath: .status.summary.problems}
        - {name: Mode, type: string, jsonPath: .status.mode}
        - {name: Plugin, type: string, jsonPath: .status.plugin.name}
        - {name: Agent, type: string, jsonPath: .status.agent}
        - {name: Changed, type: date, jsonPath: .status.changed}
        - {name: Cooling, type: integer, jsonPath: .status.summary.cooling, priority: 1}
        - {name: Orphans, type: integer, jsonPath: .status.summary.orphans, priority: 1}
        - {name: Conflicts, type: integer, jsonPath: .status.summary.conflicts, priority: 1}
        - {name: Range, type: string, jsonPath: .status.summary.range, priority: 1}
        - {name: Version, type: string, jsonPath: .status.version, priority: 1}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: What a node's ipam-agent has told ipam-monitor. It names no pod but the agent's.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            status:
              type: object
              x-kubernetes-map-type: atomic
              properties:
                agent: {type: string, enum: [Answering, Absent, Silent, Garbled], description: The rest is set only while it is Answering.}
                pod: {type: string, description: The agent's.}
                message: {type: string, description: What most needs an admin's eye.}
                changed: {type: string, format: date-time, description: When the monitor last wrote this.}
                version: {type: string}
                mode: {type: string}
                supply: {{ $supply }}
                summary:
                  description: The counts of addresses are those of the fullest range set.
                  type: object
                  properties:
                    usage: {type: string}
                    used: {type: integer}
                    cooling: {type: integer}
                    free: {type: string}
                    range: {type: string}
                    leaked: {type: integer}
                    orphans: {type: integer}
                    conflicts: {type: integer}
                    problems: {type: integer}
                plugin:
                  description: What the runtime runs as host-local.
                  type: object
                  properties:
                    name: {type: string}
                    version: {type: string}
                    drifts: {type: integer}
                    failure: {type: string, description: Why it is not what the mode asks for.}
                    kept: {type: string, description: Why an uninstall leaves ipam-local in place.}
                networks:
                  type: array
                  items:
                    type: object
                    properties:
                      network: {type: string}
                      dataDir: {type: string}
                      forPods: {type: boolean, description: Whether it is the runtime's own pod network.}
                      sharedRange: {type: string, description: The IPAMRange that it uses.}
                      outward: {type: boolean, description: Whether its pods can reach other nodes.}
                      supply: {{ $supply }}
                      orphans: {type: integer}
                      verdicts: {type: object, additionalProperties: {type: integer}}
                      settings:
                        type: array
                        items: {type: object, properties: {key: {type: string}, value: {type: string}, from: {type: string}}}
                      rangeSets:
                        type: array
                        items:
                          type: object
                          properties:
                            ranges: {type: array, items: {type: string}}
                            capacity: {type: string}
                            used: {type: integer}
                            cooling: {type: integer}
                            free: {type: string}
                problems: {{ $problems }}
                warnings: {{ $problems }}
                skipped: {type: array, items: {type: string}, description: What check could not look at.}
{{- end }}
