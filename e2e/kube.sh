#!/bin/bash
# Starts etcd, kube-apiserver and a kubelet on a test node's loopback.
set -eu
mkdir "$NODE/kube"
cd "$NODE/kube"
start() { setsid "$@" </dev/null >"$NODE/$1.log" 2>&1 & }

openssl genrsa -out accounts.key 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens.csv
start etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
	--cert-dir certs --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \
	--service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer https://127.0.0.1:6443 \
	--disable-admission-plugins ServiceAccount,TaintNodesByCondition

cat >"$KUBECONFIG" <<END
{apiVersion: v1, kind: Config, current-context: e2e,
 clusters: [{name: e2e, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$PWD/certs/apiserver.crt"}}],
 users: [{name: e2e, user: {token: "$token"}}], contexts: [{name: e2e, context: {cluster: e2e, user: e2e}}]}
END
sed -i '1i ---' "$KUBECONFIG"
for _ in $(seq 600); do kubectl get --raw /readyz >/dev/null 2>&1 && break; sleep 0.2; done

cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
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
# kubelet refuses a loopback address for its node.
ip link add node0 type bridge
ip addr add 10.77.0.1/32 dev node0
ip link set node0 up
start kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip 10.77.0.1
