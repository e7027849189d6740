//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"strings"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// definitionsAndPools have the schemas that the real objects have, less their descriptions. The IPPool's is that of whereabouts 0.8 and 0.9.
const definitionsAndPools = `
{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"network-attachment-definitions.k8s.cni.cncf.io"},
 "spec":{"group":"k8s.cni.cncf.io","scope":"Namespaced","names":{"kind":"NetworkAttachmentDefinition","plural":"network-attachment-definitions"},
 "versions":[{"name":"v1","served":true,"storage":true,"schema":{"openAPIV3Schema":{"type":"object","properties":{
  "spec":{"type":"object","properties":{"config":{"type":"string"}}}}}}}]}}
{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"ippools.whereabouts.cni.cncf.io"},
 "spec":{"group":"whereabouts.cni.cncf.io","scope":"Namespaced","names":{"kind":"IPPool","plural":"ippools"},
 "versions":[{"name":"v1alpha1","served":true,"storage":true,"schema":{"openAPIV3Schema":{"type":"object","properties":{
  "spec":{"type":"object","required":["allocations","range"],"properties":{"range":{"type":"string"},"allocations":{"type":"object",
   "additionalProperties":{"type":"object","required":["id","podref"],"properties":{"id":{"type":"string"},"podref":{"type":"string"},"ifname":{"type":"string"}}}}}}}}}}]}}`

// definitionsAndOldPools has the IPPool of whereabouts 0.5 to 0.7.
var definitionsAndOldPools = strings.NewReplacer(`["id","podref"]`, `["id"]`, `,"ifname":{"type":"string"}`, "").Replace(definitionsAndPools)

const (
	theirConfig = `{"cniVersion":"1.0.0","name":"storage","type":"macvlan","master":"uplink",` +
		`"ipam":{"type":"whereabouts","range":"192.168.50.0/24","range_start":"192.168.50.1","range_end":"192.168.50.20"}}`
	ourConfig       = "kubectl get network-attachment-definitions storage -o jsonpath='{.spec.config}'"
	labelDefinition = "kubectl label network-attachment-definitions storage argocd.argoproj.io/instance"
)

// imitate puts testbed/imitation on the nodes, as both Multus and whereabouts.
func (s *sharing) imitate() {
	s.sh(`go build -C "$TESTBED_ROOT" -o $NODE/ ./testbed/imitation; kubectl create -f - <<<'` + definitionsAndPools + `'`)
	s.await(fmt.Sprintf(`kubectl apply -f - <<<'{"apiVersion":"k8s.cni.cncf.io/v1","kind":"NetworkAttachmentDefinition","metadata":{"name":"storage"},"spec":{"config":%q}}'`, theirConfig))
	s.await(`kubectl apply -f - <<<'{"apiVersion":"whereabouts.cni.cncf.io/v1alpha1","kind":"IPPool",
		"metadata":{"name":"192.168.50.0-24","namespace":"kube-system"},"spec":{"range":"192.168.50.0/24","allocations":{}}}'`)
	for _, n := range s.nodes {
		n.sh("cp " + s.dir + "/imitation /opt/cni/bin/multus; cp " + s.dir + "/imitation /opt/cni/bin/whereabouts")
		n.write("/etc/cni/net.d/whereabouts.d/whereabouts.conf", `{"datastore":"kubernetes","gateway":"192.168.50.254"}`)
		n.write(secondFile, `{"cniVersion":"1.0.0","name":"second","plugins":[{"type":"multus"}]}`)
	}
}

// replace ends so many of a Deployment's pods, the newest first, and waits for their successors.
func (s *sharing) replace(name string, count int) {
	s.sh(fmt.Sprintf("kubectl get pods -l app=%s --sort-by .metadata.creationTimestamp -o name | tail -n %d | xargs kubectl delete", name, count))
	s.await("kubectl rollout status deployment " + name + " --timeout 2s")
}

func (s *sharing) adopt() {
	s.imitate()
	s.createPod("old-a", "n1")
	s.createPod("old-b", "n2")
	s.sh("kubectl apply -f - <<<'" + statefulSet + deployment("web", 8) + "'")
	a, b, db := s.secondAddress("old-a"), s.secondAddress("old-b"), s.secondAddress("db-0")
	s.await("kubectl get deployment web | grep 8/8")
	// kubectl exec would end with the first hiccup of the API server.
	n1 := s.nodes["n1"]
	n1.keepPinging(n1.netnsWith(a), b)
	// whereabouts' reconciler is known to lose the record of a running pod.
	s.sh(`kubectl -n kube-system patch ippool 192.168.50.0-24 --type json -p '[{"op":"remove","path":"/spec/allocations/` + strings.TrimPrefix(b, "192.168.50.") + `"}]'`)

	dryRun := Run(s.t, s.command("kubectl", "ipam", "adopt", "default/storage", "--dry-run", "--sticky=1h"))
	s.t.Log(dryRun)
	Contains(s.t, dryRun.String(), "exit 0", "unrecorded: "+b+" is on default/old-b", "gateway: 192.168.50.254", "rangeEnd: 192.168.50.20", `"sharedRange": "storage"`)
	s.write(s.dir+"/adopt.yaml", dryRun.Stdout)
	s.sh("kubectl apply --dry-run=server -f $NODE/adopt.yaml; \"$TESTBED_ROOT\"/bin/ipam-gc check --strict $NODE/adopt.yaml")
	s.sh(labelDefinition + "=storage")
	Contains(s.t, s.sh("kubectl ipam adopt default/storage 2>&1 || true"), "Argo CD would put the config back", "nothing was changed")
	s.sh(labelDefinition + "-")
	Equal(s.t, "what a dry run and a refusal have changed", s.sh(ourConfig+"; kubectl get ipamranges -o name"), theirConfig)

	Contains(s.t, s.sh("kubectl ipam adopt default/storage --sticky 1h 2>&1"), "made the IPAMRange storage", "to their nodes: 11", "edited default/storage")
	s.changeRange(`{"cooldown":"1s"}`)
	Equal(s.t, "a second run writes", regexp.MustCompile("made|edited|leased").MatchString(s.sh("kubectl ipam adopt default/storage 2>&1")), false)
	s.awaitRange("20 +11 +0 +0 +9 +0 +10 +true")
	s.replace("web", 4)
	s.awaitRange("20 +11 +[0-9]+ +0 +[0-9]+ +0 +6 +true")
	s.drainDB()
	Equal(s.t, "the address that whereabouts gave db-0", s.secondAddress("db-0"), db)

	// whereabouts takes the lowest address that its pool lacks, which old-b's would be but for its placeholder.
	Contains(s.t, s.await("kubectl ipam adopt default/storage --undo --dry-run"), "range_start")
	Contains(s.t, s.sh(ourConfig), "sharedRange")
	Contains(s.t, s.await("kubectl ipam adopt default/storage --undo 2>&1"), "edited default/storage")
	Equal(s.t, "the config after the undo", s.sh(ourConfig), theirConfig)
	s.sh("kubectl scale deployment web --replicas 11")
	s.await("kubectl get deployment web | grep 11/11")
	s.awaitRange("20 +14 +[0-9]+ +0 +[0-9]+ +0 +8 +true *$")

	s.sh(labelDefinition + "=storage")
	Contains(s.t, s.sh("kubectl ipam adopt default/storage 2>&1"), "to their nodes: 3", "now change the definition through Argo CD")
	Equal(s.t, "the config that Argo CD keeps", s.sh(ourConfig), theirConfig)
	s.sh(labelDefinition + "-")
	Contains(s.t, s.sh("kubectl ipam adopt default/storage 2>&1"), "edited default/storage")
	s.replace("web", 11)
	s.awaitRange("20 +14 +[0-9]+ +0 +[0-9]+ +0 +1 +true *$")
	n1.lostNoPing(50)
	Equal(s.t, "restarts", s.sh("kubectl get pods old-a old-b -o jsonpath='{.items[*].status.containerStatuses[*].restartCount}'"), "0 0")
	s.sh("kubectl delete pod old-a")
	s.awaitRange("20 +13 +[0-9]+ +0 +[0-9]+ +0 +0 +true *$")
	s.watcher.check(s.t, 70)
}
