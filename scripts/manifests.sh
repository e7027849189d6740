#!/bin/sh
# Renders the chart into the plain manifests, in the directory $1.
set -eu
render() { helm template ipam deploy/chart --namespace kube-system "$@" | grep -v '^# Source:'; }
{
	echo "# Rendered from deploy/chart by \`make manifests\`. Set the image and the mode before you apply it."
	render
} >"$1/ipam-agent.yaml"
{
	echo "# Rendered from deploy/chart by \`make manifests\`. Set the image and the CIDRs before you apply it."
	render --set 'agent.enabled=false,controller.enabled=true,controller.clusterCIDRs={10.244.0.0/16,fd00:244::/48},controller.serviceCIDRs={10.96.0.0/12}'
} >"$1/ipam-controller.yaml"
