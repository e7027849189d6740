//go:build e2e

package e2e

import (
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// statefulSet has one pod, which stays off the monitor's node.
const statefulSet = `{"apiVersion":"apps/v1","kind":"StatefulSet","metadata":{"name":"db"},"spec":{"selector":{"matchLabels":{"app":"db"}},
	"template":{"metadata":{"labels":{"app":"db"}},"spec":{"terminationGracePeriodSeconds":1,"automountServiceAccountToken":false,
	"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[
		{"matchExpressions":[{"key":"kubernetes.io/hostname","operator":"NotIn","values":["n1"]}]}]}}},
	"containers":[{"name":"a","image":"` + image + `","imagePullPolicy":"Never"}]}}}}`

const nodeOfDB = "kubectl get pod db-0 -o jsonpath='{.spec.nodeName}'"

// drainDB returns once the pod is bound to the other node.
func (s *sharing) drainDB() (from string) {
	from = s.await(nodeOfDB + " | grep .")
	s.sh("kubectl drain " + from + " --ignore-daemonsets --pod-selector app=db")
	s.await(nodeOfDB + " | grep -vx " + from)
	s.sh("kubectl uncordon " + from)
	return from
}

func (s *sharing) followPod() {
	s.changeRange(`{"sticky":"1h","cooldown":"30s"}`)
	s.sh("kubectl apply -f - <<<'" + statefulSet + "'")
	addr := s.secondAddress("db-0")
	for range 2 {
		Equal(s.t, "its address after the drain of "+s.drainDB(), s.secondAddress("db-0"), addr)
	}

	old := s.sh(nodeOfDB)
	s.cutOff(old)
	s.sh("kubectl cordon " + old + "; kubectl delete pod db-0 --force")
	s.await("kubectl describe pod db-0 | grep '" + addr + " follows this pod, and may still be in use on node " + old + ".*out-of-service'")
	s.await("kubectl get node " + old + " | grep NotReady")
	time.Sleep(4 * time.Second) // the monitor has seen that too
	Equal(s.t, "the new pod while the old may run", s.sh("kubectl get pod db-0 -o jsonpath='{.status.phase}'"), "Pending")

	s.nodes[old].halt()
	s.sh("kubectl taint node " + old + " node.kubernetes.io/out-of-service=nodeshutdown:NoExecute")
	Equal(s.t, "its address after the fence", s.secondAddress("db-0"), addr)
	s.boot(old)
	s.sh("kubectl taint node " + old + " node.kubernetes.io/out-of-service-; kubectl uncordon " + old + "; kubectl delete statefulset db --cascade=foreground")
	s.await("kubectl get ipamstickyaddresses | grep '" + addr + ".*default/db-0/eth1 .*Z'")
	s.sh("kubectl delete ipamrange storage --timeout 2m")
	s.await("kubectl ipam wait | grep '3 in collect'")
	s.watcher.check(s.t, 43)
}
