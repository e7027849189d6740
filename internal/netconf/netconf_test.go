package netconf

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
)

func config(ipam string) []byte {
	return []byte(`{"cniVersion":"1.0.0","name":"net","ipam":{` + ipam + `}}`)
}

func TestRangesAsADDReadsThem(t *testing.T) {
	for ipam, want := range map[string]string{
		`"subnet":"10.0.0.0/24"`:                               "[10.0.0.1-10.0.0.254] 253",
		`"SUBNET":"10.0.0.0/24","rangestart":"10.0.0.250"`:     "[10.0.0.250-10.0.0.254] 5",
		`"subnet":"10.0.0.0/31","gateway":"none"`:              "[10.0.0.0-10.0.0.1] 2",
		`"subnet":"10.0.0.0/24","exclude":["10.0.0.0/25"]`:     "[10.0.0.1-10.0.0.254] 127",
		`"subnet":null,"ranges":[[{"subnet":"fd00::/126"}]]`:   "[fd00::1-fd00::3] 2",
		`"subnet":"10.0.0.0/29","requestOnly":["10.0.0.2/31"]`: "[10.0.0.1-10.0.0.6] 3",
	} {
		c, err := Parse(config(ipam), Defaults{})
		if err != nil {
			t.Fatalf("%s: %v", ipam, err)
		}
		if got := fmt.Sprint(c.Sets, " ", c.Sets[0].Capacity()); got != want {
			t.Errorf("%s: got %s, want %s", ipam, got, want)
		}
	}
}

func TestErrorNamesItsKey(t *testing.T) {
	for ipam, want := range map[string]string{
		`"subnet":7`:  "ipam.subnet",
		`"ranges":{}`: "ipam.ranges",
		`"ranges":[[{"subnet":"10.0.0.0/24"},7]]`:              "ipam.ranges[0][1]",
		`"ranges":[[{"subnet":"10.0.0.0/24","rangeEnd":"x"}]]`: "ipam.ranges[0][0].rangeEnd",
		`"exclude":["::1",[]]`:                                 "ipam.exclude[1]",
		`"dataDir":false`:                                      "ipam.dataDir",
		`"resolvConf":[]`:                                      "ipam.resolvConf",
	} {
		_, err := Parse(config(ipam), Defaults{})
		if e, ok := errors.AsType[*Error](err); !ok || e.Key != want {
			t.Errorf("%s: got %#v, want the key %s", ipam, err, want)
		}
	}
}

func TestNothingButItsPlaceStopsADEL(t *testing.T) {
	where, err := Locate(config(`"dataDir":"/data","ranges":7,"cooldown":[],"lockTimeout":"soon"`), Defaults{})
	if err != nil || where.DataDir != "/data" || where.LockTimeout != DefaultLockTimeout {
		t.Errorf("got %+v and %v, want /data and the default timeout", where, err)
	}
}

func TestConfigWinsOverTheNetworksDefaultsAndThoseOverTheNodes(t *testing.T) {
	defaults, errs := ParseDefaults([]byte(`{"cooldown":1,"sticky":1,"lockTimeout":1,"networks":{"net":{"cooldown":2,"sticky":2}}}`))
	c, err := Parse(config(`"cooldown":3`), defaults)
	if len(errs) > 0 || err != nil {
		t.Fatal(errs, err)
	}
	got, want := [...]time.Duration{c.Cooldown, c.Sticky, c.LockWait}, [...]time.Duration{3e9, 2e9, 1e9}
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestFaultInTheDefaultsHasItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"{\n\"sticky\": \"1h\",\n\"cooldown\": \"soon\"}": "line 3: cooldown",
		"{\"networks\": {\n\"a\": {\n\"stiky\": 1}}}":     "line 3: networks.a.stiky",
		"{\n\"networks\": []}":                            "line 2: networks",
		"{\n\"sticky\": 1,\n}":                            "line 3: invalid character",
	} {
		defaults, errs := ParseDefaults([]byte(text))
		if len(errs) != 1 || !strings.HasPrefix(errs[0].Error(), want) || !defaults.IsEmpty() {
			t.Errorf("%q: got %v, want %q and no defaults", text, errs, want)
		}
	}
}

func TestRangesThatOnlyACallBrings(t *testing.T) {
	filling := Filling{PodCIDRs: SamplePodCIDRs()}
	const both = "[192.0.2.1-192.0.2.254 2001:db8::1-2001:db8::ffff:ffff:ffff:ffff]"
	for plugin, want := range map[string]string{
		`{"type":"flannel"}`: both,
		`{"type":"calico","ipam":{"type":"host-local","subnet":"usePodCidr"}}`:                                              "[192.0.2.1-192.0.2.254]",
		`{"type":"calico","ipam":{"type":"host-local","ranges":[[{"subnet":"usePodCIDR"}],[{"subnet":"usePodCidrIPv6"}]]}}`: both,
	} {
		uses, err := Uses([]byte(`{"name":"net","plugins":[` + plugin + `]}`))
		if err != nil || len(uses) != 1 || uses[0].ShowsEverySubnet() {
			t.Fatalf("%s: got %+v and %v, want one use that lacks its subnets", plugin, uses, err)
		}
		settings, err := uses[0].Settings(filling, Defaults{})
		if got := fmt.Sprint(settings.Sets); err != nil || got != want {
			t.Errorf("%s: got %s and %v, want %s", plugin, got, err, want)
		}
	}
}

func TestSavedSettingsKeepEachIPAMObject(t *testing.T) {
	var saved []byte
	for _, subnet := range []string{"10.0.0.0/24", "10.0.1.0/24", "10.0.0.0/25"} {
		c, err := Parse(config(`"subnet":"`+subnet+`"`), Defaults{})
		if err != nil {
			t.Fatal(err)
		}
		saved = c.Save(saved)
	}
	var got string
	for _, s := range DecodeSaved(saved) {
		got += fmt.Sprint(s.Sets)
	}
	if want := "[10.0.0.1-10.0.0.126][10.0.1.1-10.0.1.254]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
