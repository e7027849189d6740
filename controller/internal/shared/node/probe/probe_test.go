package probe

import (
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
)

// The end-to-end tests ask real links. These have the frames that a kernel would not send.

var (
	asked  = netip.MustParseAddr("10.0.0.7")
	device = net.HardwareAddr{2, 0, 0, 0, 0, 1}
)

func reply(t testing.TB, from net.HardwareAddr, addr netip.Addr) []byte {
	t.Helper()
	packet, err := arp.NewPacket(arp.OperationReply, from, addr, device, netip.IPv4Unspecified())
	if err != nil {
		t.Fatal(err)
	}
	payload, _ := packet.MarshalBinary()
	frame := ethernet.Frame{Source: device, Destination: device, EtherType: ethernet.EtherTypeARP, Payload: payload}
	data, _ := frame.MarshalBinary()
	return data
}

func TestOnlyAnAnswerForTheAddressCounts(t *testing.T) {
	whole := reply(t, device, asked)
	if got := answererOf(whole, asked); got != "02:00:00:00:00:01" {
		t.Errorf("got %q for an answer, want the device", got)
	}
	for what, frame := range map[string][]byte{
		"another address's": reply(t, device, asked.Next()),
		"a broadcast MAC's": reply(t, ethernet.Broadcast, asked),
		"a zero MAC's":      reply(t, make(net.HardwareAddr, 6), asked),
		"a short one":       whole[:30],
	} {
		if got := answererOf(frame, asked); got != "" {
			t.Errorf("got %q for %s, want nobody", got, what)
		}
	}
}

// Two nodes may ask about one address at once.
func TestQuestionIsNoAnswer(t *testing.T) {
	var from port
	from.HardwareAddr = device
	for _, addr := range []netip.Addr{asked, netip.MustParseAddr("fd00::7")} {
		frame, err := questionFrame(from, addr)
		if got := answererOf(frame, addr); err != nil || got != "" {
			t.Errorf("got %q (%v) for the question about %s, want nobody", got, err, addr)
		}
	}
}

func FuzzAnswerer(f *testing.F) {
	f.Add(reply(f, device, asked))
	f.Add(append([]byte{12: 0x86, 0xdd, 0x60, 20: 58, 255}, make([]byte, 64)...))
	f.Fuzz(func(t *testing.T, frame []byte) {
		for _, addr := range []netip.Addr{asked, netip.MustParseAddr("fd00::7")} {
			got := answererOf(frame, addr)
			if _, err := net.ParseMAC(string(got)); got != "" && err != nil {
				t.Fatalf("got %q, which is no MAC address", got)
			}
		}
	})
}

func TestSparesLeaveHalfOfTheTurnsToPods(t *testing.T) {
	var limit turns
	granted := func(share int) (count int) {
		for range 100 {
			if limit.await(t.Context(), share, time.Duration(0)) {
				count++
			}
		}
		return count
	}
	if spares, pods := granted(mostInASecond/2), granted(mostInASecond); spares != 5 || pods != 5 {
		t.Fatalf("got %d turns for spares and then %d for pods, want 5 and 5", spares, pods)
	}
}

func TestProxyThatHasMissedADecoyIsFoundOut(t *testing.T) {
	var (
		p      Prober
		decoys atomic.Int32
	)
	gateway := []mac{"02:00:00:00:00:01"}
	q := Question{Addr: asked, Subnet: netip.MustParsePrefix("10.0.0.0/24")}
	askDecoy := func(decoy netip.Addr) []mac {
		if decoy != q.Subnet.Addr() && decoys.Add(1) == 1 {
			return nil
		}
		return gateway
	}
	first, _ := p.believed(t.Context(), q, askDecoy, gateway)
	second, doubt := p.believed(t.Context(), q, askDecoy, gateway)
	if len(first) != 1 || len(second) != 0 || doubt == "" {
		t.Fatalf("got %q believed, and then %q with the doubt %q; want the gateway believed only once", first, second, doubt)
	}
}
