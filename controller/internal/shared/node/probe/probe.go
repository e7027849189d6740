// Package probe asks a link whether something on it has an address, by ARP or neighbour solicitation.
// It works from the host's side, needs no address there, and changes nothing on the host or in any neighbour's cache.
//
// Doubt stops no pod: whatever goes wrong here counts as silence.
package probe

import (
	"context"
	"crypto/rand"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// How long a question listens. A pod waits for the first.
const (
	briefListening = 20 * time.Millisecond
	longListening  = 100 * time.Millisecond
)

// Question is about one address.
type Question struct {
	Link   link.Link
	Addr   netip.Addr
	Subnet netip.Prefix
	// IsAwaited is whether an ADD waits for the answer. HasPod is whether a pod of this node has the address already.
	IsAwaited, HasPod bool
}

// Answer is what the link has said.
type Answer struct {
	// Occupant is the MAC address of what has answered and is believed, or "".
	Occupant string
	// IsPutOff is set if the question had no turn in time, and should be asked again.
	IsPutOff bool
	// HasFailed is set if the question could not be sent, so that nobody could have answered.
	HasFailed bool
	// Doubt says why silence means nothing on this link, or is "".
	Doubt string
}

// mac is a MAC address as text.
type mac string

// Prober is one node's. The zero value is ready, and its methods may be called at the same time.
type Prober struct {
	turns turns

	// testing is held while answerers are tested, and guards trust.
	testing sync.Mutex
	trust   map[subnetOnLink]*trust
}

type subnetOnLink struct {
	link   link.Link
	subnet netip.Prefix
}

// trust is what the decoys have shown of one subnet.
type trust struct {
	until time.Time
	// isProxy is set for each MAC that a test has found out, and answers counts how often it has been heard.
	isProxy map[mac]bool
	answers map[mac]uint
	// answersAll is set if something answers for any address, under one MAC or many.
	answersAll bool
}

// Ask never fails. An ADD waits a second at most for its turn, and other questions leave half of the turns to those.
func (p *Prober) Ask(ctx context.Context, q Question) Answer {
	ports, err := portsOf(q.Link)
	if err != nil {
		return Answer{Doubt: err.Error(), HasFailed: true}
	}
	share, patience, listening := mostInASecond/2, 10*time.Second, longListening
	if q.IsAwaited {
		share, patience, listening = mostInASecond, time.Second, briefListening
	}
	if !p.turns.await(ctx, share, patience) {
		return Answer{IsPutOff: true}
	}
	heard, err := askPorts(ports, q.Addr, listening)
	if err != nil {
		return Answer{Doubt: err.Error(), HasFailed: true}
	}
	if len(heard) == 0 {
		return Answer{}
	}
	askDecoy := func(decoy netip.Addr) []mac {
		answered, _ := askPorts(ports, decoy, longListening) // silence proves no proxy
		return answered
	}
	heard, doubt := p.believed(ctx, q, askDecoy, withoutOwn(heard))
	// A pod on a bridge answers the host for its own address. One on macvlan or ipvlan does not, and in a VLAN only the trunks are asked.
	ownPodAnswers := q.HasPod && q.Link.Kind == link.Bridge && q.Link.VLAN == 0
	if len(heard) == 0 || (ownPodAnswers && len(heard) == 1) {
		return Answer{Doubt: doubt}
	}
	return Answer{Occupant: string(heard[len(heard)-1]), Doubt: doubt} // the node's own pod is the quickest to answer
}

// believed leaves out the answers of a proxy, which would make every address look taken.
func (p *Prober) believed(ctx context.Context, q Question, askDecoy func(netip.Addr) []mac, heard []mac) (rest []mac, doubt string) {
	const trustLasts = time.Minute
	p.testing.Lock()
	defer p.testing.Unlock()
	key := subnetOnLink{q.Link, q.Subnet}
	if p.trust == nil {
		p.trust = map[subnetOnLink]*trust{}
	}
	t := p.trust[key]
	if t == nil || time.Now().After(t.until) {
		t = &trust{until: time.Now().Add(trustLasts), isProxy: map[mac]bool{}, answers: map[mac]uint{}}
		p.trust[key] = t
	}
	// One lost frame lets a proxy pass its test. So a MAC is tested at its first answer, its second, its fourth, and so on.
	isDue := false
	for _, m := range heard {
		t.answers[m]++
		isDue = isDue || (!t.isProxy[m] && bits.OnesCount(t.answers[m]) == 1)
	}
	if isDue && !t.answersAll {
		p.test(ctx, t, q, askDecoy, heard)
	}
	for _, m := range heard {
		switch {
		case t.isProxy[m]:
			doubt = fmt.Sprintf("%s answers for any address of %s, as a proxy does", m, q.Subnet)
		case t.answersAll:
			doubt = fmt.Sprintf("something answers for any address of %s", q.Subnet)
		default:
			rest = append(rest, m)
		}
	}
	return rest, doubt
}

// test asks about decoys: some addresses of the subnet at random, and its first, which no host has.
// A MAC that answers for each of the random ones is a proxy. A node with ipvlan has many addresses too, but hardly all of those.
func (p *Prober) test(ctx context.Context, t *trust, q Question, askDecoy func(netip.Addr) []mac, heard []mac) {
	const randomDecoys = 4
	answers := make([][]mac, randomDecoys+1)
	var asking sync.WaitGroup
	for i := range answers {
		decoy := q.Subnet.Masked().Addr()
		if i < randomDecoys {
			decoy = randomIn(q.Subnet, q.Addr)
		}
		if p.turns.await(ctx, mostInASecond, time.Minute) {
			asking.Go(func() { answers[i] = askDecoy(decoy) })
		}
	}
	asking.Wait()
	answersEach := func(m mac) bool {
		return !slices.ContainsFunc(answers[:randomDecoys], func(answered []mac) bool { return !slices.Contains(answered, m) })
	}
	for _, m := range heard {
		t.isProxy[m] = t.isProxy[m] || answersEach(m)
	}
	// Beside a proxy that keeps to one MAC, a device that answers too is still believed.
	isUnanswered := func(answered []mac) bool { return len(answered) == 0 }
	t.answersAll = !slices.ContainsFunc(answers, isUnanswered) && !slices.ContainsFunc(answers[0], answersEach)
}

// randomIn returns a host of the subnet other than but, unless the subnet has hardly any.
func randomIn(subnet netip.Prefix, but netip.Addr) (addr netip.Addr) {
	const tries = 20
	hosts := iprange.HostsOf(subnet)
	for range tries {
		bytes, noise := subnet.Masked().Addr().AsSlice(), make([]byte, subnet.Addr().BitLen()/8)
		_, _ = rand.Read(noise) // it never fails
		for i, mask := range net.CIDRMask(subnet.Bits(), subnet.Addr().BitLen()) {
			bytes[i] |= noise[i] &^ mask
		}
		if addr, _ = netip.AddrFromSlice(bytes); addr != but && hosts.Contains(addr) {
			break
		}
	}
	return addr
}
