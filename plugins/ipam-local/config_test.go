package main_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func wroteNothing(t *testing.T, n Network) {
	t.Helper()
	entries, err := os.ReadDir(n.DataDir)
	Must(t, err)
	Equal(t, "entries in the data directory", len(entries), 0)
}

func TestBadConfigNamesKeyAndValue(t *testing.T) {
	fifo, huge := filepath.Join(t.TempDir(), "fifo"), filepath.Join(t.TempDir(), "huge")
	Must(t, unix.Mkfifo(fifo, 0o600))
	Must(t, os.WriteFile(huge, make([]byte, 1<<20+1), 0o600))
	for ipam, parts := range map[string][]string{
		small + `,"cooldown":"soon"`:                                             {"ipam.cooldown", "soon"},
		small + `,"cooldown":-1`:                                                 {"ipam.cooldown", "-1"},
		small + `,"cooldown":"-5s"`:                                              {"ipam.cooldown", "-5s"},
		small + `,"cooldown":1e300`:                                              {"ipam.cooldown", "1e300"},
		small + `,"cooldown":"NaN"`:                                              {"ipam.cooldown", "NaN"},
		small + `,"cooldown":true`:                                               {"ipam.cooldown", "true"},
		small + `,"lockTimeout":"1 minute"`:                                      {"ipam.lockTimeout", "1 minute"},
		small + `,"cooldownPolicy":"besteffort"`:                                 {"ipam.cooldownPolicy", "besteffort", "bestEffort"},
		small + `,"exclude":["10.0.0.300"]`:                                      {"ipam.exclude[0]", "10.0.0.300"},
		small + `,"exclude":["10.0.0.3/30"]`:                                     {"ipam.exclude[0]", "10.0.0.3/30", "10.0.0.0/30"},
		small + `,"exclude":"10.0.0.3"`:                                          {"ipam.exclude", "10.0.0.3", "list"},
		small + `,"sticky":"a day"`:                                              {"ipam.sticky", "a day", "24h"},
		small + `,"history":"lots"`:                                              {"ipam.history", "lots", "16MiB"},
		small + `,"history":"1KiB"`:                                              {"ipam.history", "64KiB"},
		small + `,"history":-1`:                                                  {"ipam.history", "-1"},
		small + `,"gateway":"None"`:                                              {"ipam.gateway", "None"},
		small + `,"routes":[` + strings.Repeat(`{"dst":"::/0"},`, 16384) + `{}]`: {"ipam.routes", "16384"},
		small + `,"reclaim":"yes"`:                                               {"ipam.reclaim", "yes"},
		small + `,"routes":[{"dst":"default"}]`:                                  {"ipam.routes", "default"},
		small + `,"routes":[null]`:                                               {"ipam.routes", "null"},
		small + `,"gateway":"fd00::1"`:                                           {"ipam.gateway", "fd00::1"},
		small + `,"rangeStart":7`:                                                {"ipam.rangeStart", "7"},
		small + `,"resolvConf":"` + fifo + `"`:                                   {"ipam.resolvConf", "FIFO"},
		small + `,"resolvConf":"` + huge + `"`:                                   {"ipam.resolvConf", "limit"},
		small + `,"resolvConf":"/dev/zero"`:                                      {"ipam.resolvConf", "limit"},
		`"ranges":[{"subnet":"10.0.0.0/24"}]`:                                    {"ipam.ranges[0]", "10.0.0.0/24", "[[{"},
		`"ranges":[[{"subnet":"10.0.0.0"}]]`:                                     {"ipam.ranges[0][0].subnet", "10.0.0.0"},
		`"ranges":[[{"subnet":"10.0.0.1/24"}]]`:                                  {"ipam.ranges[0][0].subnet", "10.0.0.1/24"},

		`"ranges":[` + strings.Repeat(`[{"subnet":"10.0.0.0/24"}],`, 1024) + `[]]`: {"ipam.ranges", "1024"},
		small + `,"exclude":[` + strings.Repeat(`"10.0.0.2",`, 65536) + `"::1"]`:   {"ipam.exclude", "65536"},
		small + `,"padding":"` + strings.Repeat("x", 16<<20) + `"`:                 {"16 MiB"},
	} {
		n := NewNetwork(t, ipam)
		Equal(t, "the error is short", len(refused(t, n.Call(Add, "a", nil), 7, parts...).Stdout) < 1000, true)
		wroteNothing(t, n)
	}
}

func TestBadCallWritesNothing(t *testing.T) {
	n := NewNetwork(t, small)
	refused(t, asking(n.Call(Add, "a", nil), "10.0.0"), 4, "invalid IP address 10.0.0")
	refused(t, Call{Binary: Plugin, Verb: Add, ID: "a", Args: "FOO=1", Config: n.Config()}, 4, "unknown args", "FOO=1")
	refused(t, n.WithTop(`"runtimeConfig":{"ips":["x"]}`).Call(Add, "a", nil), 7, "runtimeConfig.ips", "invalid IP address x")
	refused(t, Call{Binary: Plugin, Verb: Add, ID: "a", Config: `{"name":"net"}`}, 7, "missing 'ipam' key")
	refused(t, Call{Binary: Plugin, Verb: Add, ID: "a", Config: `{"name":`}, 6)
	own := n.Call(Add, "a", nil)
	own.NetNS = "/proc/self/ns/net"
	refused(t, own, 8, "should not be the same")
	endless := n.Call(Add, "a", nil).Command()
	zero, err := os.Open("/dev/zero")
	Must(t, err)
	defer zero.Close()
	endless.Stdin = zero
	Contains(t, Run(t, endless).Stdout, "larger than the limit")
	wroteNothing(t, n)

	allowed := own.Command()
	allowed.Env = append(allowed.Env, "CNI_NETNS_OVERRIDE=true")
	Contains(t, Run(t, allowed).Stdout, "10.0.0.2")
	own.Verb = Del // as under skel's own check, it releases and then fails
	refused(t, own, 8, "should not be the same")
	Equal(t, "reserved", n.Reserved(t), "")
}

func TestAcceptedConfig(t *testing.T) {
	for ipam, want := range map[string]string{
		small + `,"gateway":"192.168.0.1"`:                                        "10.0.0.1",
		small + `,"history":"1.5 MB","sticky":3600`:                               "10.0.0.2",
		small + `,"history":"16Mi"`:                                               "10.0.0.2",
		small + `,"cooldown":"1.5","lockTimeout":2,"exclude":null`:                "10.0.0.2",
		`"Subnet":"10.0.0.0/29","rangeStart":"::ffff:10.0.0.4"`:                   "10.0.0.4",
		small + `,"rangeStart":"","padding":"` + strings.Repeat("x", 1<<20) + `"`: "10.0.0.2",
		`"subnet":"fd00::/48","exclude":["fd00::/49","fd00:0:0:8000::"]`:          "fd00:0:0:8000::1",
		`"subnet":"255.255.255.252/30","rangeEnd":"255.255.255.255"`:              "255.255.255.254",
	} {
		Equal(t, "address", NewNetwork(t, ipam).Add(t, "a", nil), want)
	}
}

func TestResolvConfAsPeopleSaveIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "resolv.conf")
	result := func(text string) string {
		Must(t, os.WriteFile(path, []byte(text), 0o644))
		return NewNetwork(t, small+`,"resolvConf":"`+path+`"`).Call(Add, "a", nil).Must(t).Stdout
	}
	const clean = "nameserver 10.0.0.53\nsearch a b\n"
	want := result(clean)
	Contains(t, want, `"10.0.0.53"`, `"b"`)
	utf16 := "\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00"
	for _, text := range []string{"\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", "\r"), strings.TrimSpace(clean), utf16} {
		Equal(t, "result", result(text), want)
	}
}

func TestExclude(t *testing.T) {
	n := NewNetwork(t, small+`,"exclude":["10.0.0.4/31","10.0.0.2","fd00::/8"]`)
	Equal(t, "addresses", n.Add(t, "a", nil)+" "+n.Add(t, "b", nil), "10.0.0.3 10.0.0.6")
	refused(t, n.Call(Add, "c", nil), 999, "no IP addresses available")
	refused(t, asking(n.Call(Add, "c", nil), "10.0.0.5"), 999, "not available", "ipam.exclude")

	// An address that is excluded while it cools is not handed back either.
	n.Del(t, "a")
	refused(t, n.With(small+`,"exclude":["10.0.0.0/29"],"cooldownPolicy":"bestEffort"`).Call(Add, "a", nil), 999, "0 cooling")
}
