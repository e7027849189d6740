//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

// meddler takes a patch that sets a Node's CIDRs. It may call deliver at any time,
// and returns the status to answer with, or 0 to break the connection.
type meddler func(node string, deliver func() int) int

// forwarder passes requests on to the API server, as a user's.
func (c *cluster) forwarder(user *envtest.AuthenticatedUser) http.Handler {
	transport, err := rest.TransportFor(user.Config())
	must(c.t, err)
	target, err := url.Parse(user.Config().Host)
	must(c.t, err)
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.Transport, forward.FlushInterval, forward.ErrorLog = transport, -1, log.New(io.Discard, "", 0)
	return forward
}

// kubeconfigFor returns a file that leads to server, which ends with the test.
func (c *cluster) kubeconfigFor(server *httptest.Server) string {
	c.t.Cleanup(server.Close)
	return c.file(fmt.Appendf(nil, `{"apiVersion":"v1","kind":"Config","current-context":"c",
		"clusters":[{"name":"c","cluster":{"server":%q}}],"contexts":[{"name":"c","context":{"cluster":"c"}}]}`, server.URL))
}

// proxy returns the flag that makes a controller's patches go through meddle.
func (c *cluster) proxy(meddle meddler) string {
	forward := c.forwarder(c.account)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		node, isNode := strings.CutPrefix(r.URL.Path, "/api/v1/nodes/")
		if !isNode || !bytes.Contains(body, []byte("podCIDR")) {
			forward.ServeHTTP(w, r)
			return
		}
		reply, late := httptest.NewRecorder(), r.Clone(context.Background())
		status := meddle(node, func() int { forward.ServeHTTP(reply, late); return reply.Code })
		if status == 0 {
			panic(http.ErrAbortHandler)
		}
		w.Header().Set("Content-Type", reply.Header().Get("Content-Type"))
		w.WriteHeader(status)
		if status == reply.Code {
			_, _ = reply.Body.WriteTo(w)
		}
	}))
	return " --kubeconfig " + c.kubeconfigFor(server)
}

// delaying holds back every patch of one Node, and gives the first to the test.
func delaying(name string) (meddler, <-chan func() int) {
	first := make(chan func() int, 1)
	return func(node string, deliver func() int) int {
		if node != name {
			return deliver()
		}
		select {
		case first <- deliver:
		default:
		}
		return 0
	}, first
}

func TestFaults(t *testing.T) {
	shared := newCluster(t)
	const pools = "--cluster-cidrs 10.0.0.0/18,fd00::/58"
	addMany := func(c *cluster, prefix string, count int) {
		for i := range count {
			c.add(fmt.Sprint(prefix, i))
		}
	}

	shared.run(t, "lost replies and refusals", func(c *cluster) {
		var patches atomic.Int32
		p := c.start(pools + c.proxy(func(_ string, deliver func() int) int {
			turn := patches.Add(1) % 6
			if turn < 2 {
				deliver()
			} else if turn == 5 {
				return deliver()
			}
			return [...]int{0, http.StatusGatewayTimeout, 0, http.StatusInternalServerError, http.StatusTooManyRequests}[turn]
		}))
		addMany(c, "n", 64) // all that there are, so a single leak would starve one
		c.await("(64 with, 0 without)", c.cidrs)
		c.kubectl("delete", "nodes", "--all", "--wait=false")
		c.await(used("10.0.0.0/18", 0)+used("fd00::/58", 0), p.metrics)
	})

	shared.run(t, "a patch that arrives late", func(c *cluster) {
		meddle, late := delaying("a")
		p := c.start("--cluster-cidrs 10.0.0.0/24" + c.proxy(meddle))
		c.add("a")
		deliver := <-late
		<-late // by now a live read has shown no CIDRs
		c.add("b")
		c.await("b CIDRNotAvailable", c.events)
		deliver()
		c.await("a[10.0.0.0/24] b[]", c.cidrs)
		c.await(used("10.0.0.0/24", 1)+"waiting_nodes 1\n", p.metrics)
	})

	shared.run(t, "a patch that outlives its leader", func(c *cluster) {
		meddle, late := delaying("a")
		old := c.start("--cluster-cidrs 10.0.0.0/24" + c.proxy(meddle))
		c.add("a")
		deliver := <-late
		old.end(syscall.SIGTERM)
		c.start("--cluster-cidrs 10.0.0.0/24" + c.proxy(func(node string, deliver func() int) int {
			if node == "a" {
				return http.StatusTooManyRequests
			}
			return deliver()
		}))
		c.add("b")
		c.await("a[] b[10.0.0.0/24]", c.cidrs)
		c.await("409", func() string { return fmt.Sprint(deliver(), c.cidrs()) })
	})

	shared.run(t, "killed mid-allocation", func(c *cluster) {
		addMany(c, "n", 64)
		for range 4 {
			landed := make(chan int, 64)
			p := c.start(pools + " --leader-elect=false --kube-api-qps 20 --kube-api-burst 2" + c.proxy(func(_ string, deliver func() int) int {
				landed <- deliver()
				return 0
			}))
			for range 3 {
				<-landed
			}
			p.end(syscall.SIGKILL)
		}
		if strings.Contains(c.cidrs(), " 0 without") {
			c.t.Fatal("the kills came too late")
		}
		p := c.start(pools)
		c.await("(64 with, 0 without)", c.cidrs)
		c.await(used("10.0.0.0/18", 64), p.metrics)
	})

	shared.run(t, "a frozen leader wakes to an empty Lease", func(c *cluster) {
		old := c.start(pools)
		c.await("assignments_total 0", old.metrics)
		must(c.t, old.Process.Signal(syscall.SIGSTOP))
		successor := c.start(pools)
		c.add("a")
		c.await("a[10.0.0.0/24 fd00::/64]", c.cidrs)
		successor.end(syscall.SIGTERM)
		c.add("b")
		must(c.t, old.Process.Signal(syscall.SIGCONT))
		c.await("ipam-controller: ", old.log)
		if _ = old.Wait(); old.ProcessState.ExitCode() != 1 || strings.Contains(old.log(), "msg=assigned") {
			c.t.Fatal("the old leader must exit, and assign nothing: ", old.ProcessState)
		}
		c.start(pools)
		c.await("(2 with, 0 without)", c.cidrs)
	})

	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL, syscall.SIGSTOP} {
		shared.run(t, "failover when "+signal.String(), func(c *cluster) {
			leader := c.start(pools + " --kube-api-qps 10 --kube-api-burst 2")
			c.await("assignments_total 0", leader.metrics)
			standby := c.start(pools)
			addMany(c, "n", 40)
			c.await("msg=assigned", leader.log)
			if strings.Contains(standby.metrics(), "assignments_total") {
				c.t.Fatal("two leaders")
			}
			must(c.t, leader.Process.Signal(signal))
			c.await("(40 with, 0 without)", c.cidrs)
			assigned := strings.Count(leader.log(), "msg=assigned")
			must(c.t, leader.Process.Signal(syscall.SIGCONT))
			addMany(c, "m", 24)
			c.await("(64 with, 0 without)", c.cidrs)
			c.await(used("10.0.0.0/18", 64), standby.metrics)
			if assigned >= 40 || regexp.MustCompile(`msg=assigned.* node=m`).MatchString(leader.log()) {
				c.t.Fatal("the old leader worked on after ", assigned)
			}
			if left := c.kubectl("get", "nodes", "-o", "jsonpath={..annotations}"); left != "" {
				c.t.Fatal("annotations are left: ", left)
			}
		})
	}
}
