#!/bin/bash
# Starts one part of Kubernetes on a test machine. $NODE/kube/PROGRAM.pid has each process's ID.
#
#   kube.sh api-server ADDRESS [FLAG...]   etcd and kube-apiserver; writes $KUBECONFIG
#   kube.sh managers                       the scheduler and the controller manager
#   kube.sh kubelet NAME ADDRESS [FLAG...]
set -eu
mkdir -p "$NODE/kube"
cd "$NODE/kube"
start() { setsid "$@" </dev/null >>"$NODE/$1.log" 2>&1 & echo $! >"$1.pid"; }

api-server() {
	address=$1
	shift
	if [ ! -e tokens.csv ]; then # else it starts again
		openssl genrsa -out accounts.key 2048 2>/dev/null
		echo "$(openssl rand -hex 16),admin,1,system:masters" >tokens.csv
	fi
	token=$(cut -d, -f1 tokens.csv)
	start etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
	start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address "$address" --advertise-address "$address" --endpoint-reconciler-type none \
		--cert-dir certs --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \
		--service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer "https://$address:6443" \
		--allow-privileged --kubelet-preferred-address-types InternalIP "$@"
	cat >"$KUBECONFIG" <<-END
		---
		{apiVersion: v1, kind: Config, current-context: e2e,
		 clusters: [{name: e2e, cluster: {server: "https://$address:6443", certificate-authority: "$PWD/certs/apiserver.crt"}}],
		 users: [{name: e2e, user: {token: "$token"}}], contexts: [{name: e2e, context: {cluster: e2e, user: e2e}}]}
	END
	chmod 600 "$KUBECONFIG"
	for _ in $(seq 600); do kubectl get --raw /readyz >/dev/null 2>&1 && break; sleep 0.2; done
}

managers() {
	start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
	start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 --root-ca-file certs/apiserver.crt \
		--service-account-private-key-file accounts.key --flex-volume-plugin-dir "$PWD/volumes"
}

kubelet() {
	cat >kubelet.yaml <<-END
		apiVersion: kubelet.config.k8s.io/v1beta1
		kind: KubeletConfiguration
		address: $2
		authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
		authorization: {mode: AlwaysAllow}
		containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
		volumePluginDir: $PWD/volumes
		cgroupDriver: cgroupfs
		cgroupsPerQOS: false
		enforceNodeAllocatable: []
		failCgroupV1: false
		failSwapOn: false
		oomScoreAdj: 0
		resolvConf: ""
		makeIPTablesUtilChains: false
		imageGCHighThresholdPercent: 100
		evictionHard: {memory.available: 100Mi}
	END
	start kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --hostname-override "$1" --node-ip "$2" "${@:3}"
}

"$@"
