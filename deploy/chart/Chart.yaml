apiVersion: v2
name: ipam-local
description: Frees leaked pod addresses on every node, and can put ipam-local in host-local's place
type: application
version: 1.2.0
appVersion: 1.2.0
kubeVersion: ">=1.26.0-0"
