package netconf

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/internal/textfile"
)

const seedConfig = `{"cniVersion":"1.0.0","name":"n","args":{"cni":{"ips":["10.0.0.9/24"]}},"cni.dev/attachments":[{"containerID":"a"}],
"runtimeConfig":{"ipRanges":[[{"subnet":"fd00::/64"}]]},"ipam":{"type":"ipam-local","subnet":"10.0.0.0/24","rangeStart":"10.0.0.5",
"gateway":"192.0.2.1","cooldown":1.5,"cooldownPolicy":"bestEffort","exclude":["10.0.0.8/30","fd00::9"],"routes":[{"dst":"::/0"}]}}`

func FuzzConfig(f *testing.F) {
	for _, seed := range []string{seedConfig, `{"name":"n","plugins":[` + seedConfig + `,null]}`, `{"ipam":{"ranges":[[null]]}}`, `null`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = ValidAttachments(data)
		uses, _ := Uses(data)
		for _, use := range uses {
			_, _ = use.Settings(Filling{PodCIDRs: SamplePodCIDRs()}, Defaults{})
			_, _, _ = use.Problems(), use.IgnoredKeys(), use.OurKeysInUse()
		}
		c, err := Parse(data, Defaults{})
		if err != nil || len(c.Sets) == 0 {
			return
		}
		if where, err := Locate(data, Defaults{}); err != nil || where != c.Location {
			t.Fatalf("ADD uses %v, and DEL %v: %v", c.Location, where, err)
		}
		for _, set := range c.Sets {
			a, _ := set.Next(netip.Addr{}, func(netip.Addr) (netip.Addr, error) { return netip.Addr{}, nil })
			if r, _ := set.RangeOf(a); a.IsValid() && (!set.Usable(a) || !r.Subnet.Contains(a)) {
				t.Fatalf("%v gives %v", set, a)
			}
		}
	})
}

func FuzzSettings(f *testing.F) {
	c, err := Parse([]byte(seedConfig), Defaults{})
	if err != nil {
		f.Fatal(err)
	}
	if s, _ := DecodeSettings(c.Encode()); !bytes.Equal(s.Encode(), c.Encode()) {
		f.Fatalf("%s reads back as %s", c.Encode(), s.Encode())
	}
	f.Add(c.Encode())
	f.Add([]byte("set\nset\nrange ::2 ::1 :: ::/0\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, ok := DecodeSettings(data)
		if !ok || s.Policy == "" {
			return
		}
		if again, _ := DecodeSettings(s.Encode()); !bytes.Equal(again.Encode(), s.Encode()) {
			t.Fatalf("%s reads back as %s", s.Encode(), again.Encode())
		}
	})
}

func FuzzArgs(f *testing.F) {
	for _, seed := range []string{"IgnoreUnknown=1;K8S_POD_NAME=a;IP=10.0.0.2/24", "IP=fe80::1%eth0", "CommonArgs=1", "=;"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, args string) {
		a, _ := RequestedInArgs(args)
		isOdd := func(a netip.Addr) bool { return !a.IsValid() || a.Is4In6() || a.Zone() != "" }
		if pod := PodInArgs(args); slices.ContainsFunc(a, isOdd) || strings.Contains(pod.Name, ";") {
			t.Fatalf("%q gives %v and %v", args, a, pod)
		}
	})
}

func FuzzResolvConf(f *testing.F) {
	for _, seed := range []string{"nameserver 1.1.1.1\r\nsearch a b\roptions x", "\xff\xfen\x00", "\ufeffdomain"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		dns := parseResolvConf(string(textfile.Normalise(data)))
		if all := dns.Domain + strings.Join(dns.Nameservers, "") + strings.Join(dns.Search, ""); strings.ContainsAny(all, " \r\n") {
			t.Fatalf("%q gives %+v", data, dns)
		}
	})
}
