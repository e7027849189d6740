//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// startPods starts 100 pods, eight at a time. Like kubelet it tries again, but only
// while the plugin says that an address is cooling.
func (n *node) startPods(lap int) (pods []*pod, retries int) {
	var (
		starts errgroup.Group
		mu     sync.Mutex
	)
	starts.SetLimit(8)
	deadline := time.Now().Add(5 * time.Minute)
	for i := range 100 {
		starts.Go(func() error {
			for {
				p, err := n.tryPod(n.t.Context(), fmt.Sprint("lap-", lap, "-", i), cri.NamespaceMode_POD)
				mu.Lock()
				cooling := err != nil && strings.Contains(err.Error(), "the next is free in") && time.Now().Before(deadline)
				if cooling {
					retries++
				} else if err == nil {
					pods = append(pods, p)
				}
				mu.Unlock()
				switch {
				case cooling:
					time.Sleep(3 * time.Second)
				case err != nil && !strings.Contains(err.Error(), "no IP addresses available"):
					return err
				default:
					return nil
				}
			}
		})
	}
	Must(n.t, starts.Wait())
	return pods, retries
}

// laps loses every sandbox six times, and returns how many pods started each time.
func laps(t testing.TB, ipam Binary) (started []int) {
	n := bareNode(t, conflist(bridge, ipam, `"subnet":"10.88.0.0/24"`))
	n.sh(`cp "$TESTBED_ROOT"/.tools/test/ipam-local /opt/cni/bin/`) // and no collector
	n.startRuntime()
	// Two losses in a row without a reboot make the third lap wait out the cooldown.
	for lap, reboot := range []bool{false, false, true, false, true, true, false} {
		start := time.Now()
		pods, retries := n.startPods(lap)
		t.Logf("lap %d: %d pods in %.0f s, %d retries", lap, len(pods), time.Since(start).Seconds(), retries)
		Equal(t, "distinct addresses in use", len(n.addressesInUse()), len(pods))
		files := n.files().Reservations(t)
		for _, p := range pods {
			Equal(t, "owner", files[p.addrs[0]], p.id+"\r\neth0")
		}
		if started = append(started, len(pods)); lap == 6 {
			break
		} else if reboot {
			n.halt()
			Must(t, os.RemoveAll(n.dir+"/disk/var/lib/containerd"))
			n.boot()
			n.startRuntime()
		} else if n.wipeRuntime(); len(pods) > 0 {
			n.unmount(pods...)
		}
	}
	return started
}

func TestNodeHealsItself(t *testing.T) {
	Equal(t, "pods started", fmt.Sprint(laps(t, Plugin)), "[100 100 100 100 100 100 100]")
}

// 100 pods run on a /25 while pods are replaced, and every other DEL is lost.
func TestSlowLeakRefusesNoAdd(t *testing.T) {
	n := newNode(t, conflist(bridge, Plugin, `"subnet":"10.88.0.0/25","cooldown":"3s"`))
	n.rig(Plugin)
	pods, retries := n.startPods(0)
	Equal(t, "pods and retries", fmt.Sprint(len(pods), retries), "100 0")
	// At this pace at most 16 addresses cool or wait to be reclaimed, of the 25 to spare.
	pace := time.NewTicker(250 * time.Millisecond)
	defer pace.Stop()
	for i := range pods {
		<-pace.C
		if i%2 == 0 {
			n.loseDEL(pods[i])
		} else {
			Must(t, n.remove(pods[i]))
		}
		pods[i] = n.pod(fmt.Sprint("next-", i))
	}
	Equal(t, "distinct addresses in use", len(n.addressesInUse()), 100)
	status := n.sh("ipam-gc status")
	Contains(t, status, "reclaimed by the plugin")
	Equal(t, status, strings.Contains(status, "refused ADDs"), false)
}

// One node has its data on FUSE, which several could mount. host-local's file there names no machine.
func TestLeakOnFUSEThatTheRuntimeLists(t *testing.T) {
	n := bareNode(t, conflist(bridge, HostLocal, `"subnet":"10.88.0.0/24"`))
	n.sh("mkdir -p /var/lib/cni/networks /var/lib/backing; bindfs /var/lib/backing /var/lib/cni/networks")
	n.copyOurs()
	n.startRuntime()
	p := n.pod("web")
	n.killPause(p)
	n.unmount(p)
	Contains(t, n.sh("ipam-gc status"), "it is on a network filesystem")
	expect(t, n.gc(now), map[*pod]string{p: "leaked/released"})
}
