//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// ctr passes no arguments, and never tries again.
func TestJobsOfCtrInTurn(t *testing.T) {
	n := newNode(t, conflist(bridge, Plugin, `"subnet":"10.88.0.0/29","cooldown":"10s"`))
	for i := range 6 {
		n.sh(fmt.Sprint("ctr -n k8s.io run --rm --cni ", image, " job", i, " /bin/sleep 0"))
	}
	Equal(t, "grants", strings.Count(n.sh("ipam-gc history"), "10.88.0."), 6)
}

// Each job leaves the one address cooling for 30 s, so the last two reach the limit of five minutes. The
// calls are podman's, and are made without it, so that one job ends before the next begins on any machine.
func TestThirteenJobsOnOneAddress(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.91.0.0/30"`)
	job := func(i int) error {
		call := n.Call(Add, fmt.Sprint("job", i), nil)
		call.Args = fmt.Sprint("IgnoreUnknown=1;K8S_POD_NAME=job", i)
		if out, err := call.Command().Output(); err != nil {
			return fmt.Errorf("job %d: %w: %s", i, err, out)
		}
		call.Verb = Del
		return call.Command().Run()
	}
	Must(t, job(0))
	var jobs errgroup.Group
	for i := 1; i < 13; i++ {
		time.Sleep(300 * time.Millisecond)
		jobs.Go(func() error { return job(i) })
	}
	Must(t, jobs.Wait())
}
