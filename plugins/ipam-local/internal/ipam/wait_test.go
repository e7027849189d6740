package ipam

import (
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// On a shared range, the cooling addresses may be another node's, and that may never return them.
func TestWaitEndsThoughNoCoolingAddressCanBeTaken(t *testing.T) {
	conf := new(netconf.Config)
	conf.Policy = netconf.Wait
	for _, isOver := range []bool{false, true} {
		w := waiter{isOver: isOver}
		if _, waits := w.pauseAfter(conf, &refusal{cause: onlyCooling, wait: time.Second}, time.Hour); waits == isOver {
			t.Errorf("with the limit passed: %v, got that it waits: %v", isOver, waits)
		}
	}
}

// The leaser has answered each request, as with an address that then turned out to be occupied.
func TestADDThatRunsOutOfTimeDoesNotBlameTheLeaser(t *testing.T) {
	a := add{
		plugin: Plugin{Clock: func() store.Instant { return store.Instant{Uptime: askLimit - time.Millisecond} }},
		shared: &shared{dir: leasedir.Dir(t.TempDir()), deadline: askLimit},
	}
	if err := a.ask(leasedir.Request{}); err != nil {
		t.Fatal(err)
	}
	if got := a.shared.denial.msg; !strings.Contains(got, "it could use none") {
		t.Errorf("got %q, want that it could use none of its leases", got)
	}
}
