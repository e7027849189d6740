package ipam

import (
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/netconf"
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
