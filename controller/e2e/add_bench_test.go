//go:build e2e

package e2e

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
)

// This file times whole processes of the plugin against a real API server, which has the same cores.

// breather is long enough for a node's ten probes a second not to run out.
const breather = 100 * time.Millisecond

func unprobed(subnet string) string { return `"probe":false,"ranges":[[{"subnet":"` + subnet + `"}]]` }

func BenchmarkSharedSpare(b *testing.B) {
	s := newSharing(b)
	const namespaces = 5000
	s.inParallel(namespaces, func(i int) error {
		name := metav1.ObjectMeta{Name: fmt.Sprint("team-", i)}
		_, err := s.admin.CoreV1().Namespaces().Create(b.Context(), &corev1.Namespace{ObjectMeta: name}, metav1.CreateOptions{})
		return err
	})
	s.startMonitor()
	s.makeRange("plain", `"ranges":[[{"subnet":"10.1.0.0/16"}]]`)
	s.makeRange("beside", `"ranges":[[{"subnet":"10.2.0.0/16"}]],"whereabouts":{}`)
	s.makeRange("selecting", `"ranges":[[{"subnet":"10.3.0.0/16","nodeSelector":{"zone":"0"}},{"subnet":"10.4.0.0/16","nodeSelector":{"zone":"1"}}]],
		"namespaceSelector":{"matchExpressions":[{"key":"banned","operator":"DoesNotExist"}]}`)
	h := s.newHost("real")
	s.kubectl("label", "node", h.name, "zone=0")
	s.awaitReady("plain", "beside", "selecting")

	// A node writes its list a quarter of a second after an ADD.
	ms := inTurn(101, 3*breather, h.adding(1, ownRange), h.adding(1, "plain"), h.adding(1, "beside"), h.adding(1, "selecting"))
	s.compare("an ADD from a spare, against one from the node's own range", ms[1], ms[0], 1.1)
	// Medians of one case differ by some percent.
	s.compare("the same beside whereabouts, against without", ms[2], ms[1], 1.05)
	s.compare("the same with both selectors among 5,000 namespaces, against neither", ms[3], ms[1], 1.05)
	b.ReportMetric(0, "ns/op")
}

// newAskingHost is cordoned, so it gets no spares, and each of its ADDs must ask.
func (s *sharing) newAskingHost(name string) *host {
	h := s.newHost(name)
	s.kubectl("cordon", name)
	return h
}

func BenchmarkSharedAsk(b *testing.B) {
	s := newSharing(b)
	s.startMonitor()
	s.makeRange("plain", unprobed("10.1.0.0/16"))
	s.makeRange("probed", `"ranges":[[{"subnet":"10.2.0.0/16"}]]`)
	s.makeRange("sticky", `"ranges":[[{"subnet":"10.3.0.0/16"}]],"sticky":"1h"`)
	from, to := s.newAskingHost("a"), s.newAskingHost("b")
	s.awaitReady("plain", "probed", "sticky")

	h, old := from, newSandbox("sticky", "db-0")
	from.run("ADD", old)
	move := func() time.Duration {
		from.run("DEL", old)
		time.Sleep(breather)
		old, from, to = newSandbox("sticky", "db-0"), to, from
		return from.run("ADD", old)
	}
	ms := inTurn(61, breather, h.adding(1, ownRange), h.adding(1, "plain"), h.adding(1, "probed"), move)
	alone := ms[1]
	s.compare("an ADD that must ask", alone, ms[0], 12)
	s.compare("the same with the probe", ms[2], ms[0], 12)
	s.limit("the ms that the probe adds", ms[2]-ms[1], 20)
	s.compare("a sticky address that moves, against an ADD that must ask", ms[3], ms[1], 2)

	burst := s.newAskingHost("burst")
	afterTheProbes := func() time.Duration { // the addresses that went unasked are asked about afterwards
		defer time.Sleep(8 * time.Second)
		return burst.adding(50, "probed")()
	}
	ms = inTurn(5, 2*time.Second, burst.adding(50, ownRange), burst.adding(50, "plain"), afterTheProbes)
	s.compare("50 at once with no spares", ms[1], ms[0], 4)
	s.limit("the ms that the probe adds to those", ms[2]-ms[1], 1200)

	for i := range 100 {
		s.makeRange(fmt.Sprint("twin-", i), unprobed("10.4.0.0/16"))
	}
	s.awaitReady("twin-0", "twin-99")
	ms = inTurn(121, 3*breather, h.adding(1, "twin-0"))
	s.compare("an ADD that must ask, of one of 100 ranges that overlap, against that before there were any", ms[0], alone, 2)
	b.ReportMetric(0, "ns/op")
}

func BenchmarkSharedAskAmongMany(b *testing.B) {
	s := newSharing(b)
	s.makeRange("plain", unprobed("10.1.0.0/16"))
	s.simulate(100, 100, "plain", "10.1.128.0")
	s.startMonitor()
	h := s.newAskingHost("real")
	s.awaitStatus("plain", func(r v1alpha1.RangeStatus) bool { return r.Used == 10_000 })
	time.Sleep(10 * time.Second)
	ms := inTurn(61, breather, h.adding(1, ownRange), h.adding(1, "plain"))
	s.compare("an ADD that must ask, with 10,000 leased", ms[1], ms[0], 12)
	b.ReportMetric(0, "ns/op")
}
