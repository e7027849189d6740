#!/bin/sh
# manifests.sh DIR [CHART] renders the chart into the plain manifests.
set -eu
chart=${2:-deploy/chart}
render() { helm template ipam "$chart" --namespace kube-system "$@" | grep -v '^# Source:'; }
heading="# Rendered from deploy/chart by \`make manifests\`. Set the image and the"
{
	echo "$heading mode before you apply it."
	render
} >"$1/ipam-agent.yaml"
{
	echo "$heading CIDRs before you apply it."
	render --set 'agent.enabled=false,controller.enabled=true' \
		--set 'controller.clusterCIDRs={10.244.0.0/16,fd00:244::/48},controller.serviceCIDRs={10.96.0.0/12}'
} >"$1/ipam-controller.yaml"
