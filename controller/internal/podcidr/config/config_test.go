package config

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"
)

func describe(c Config) (text string) {
	for _, p := range c.Pools {
		for _, r := range p.Ranges {
			text += fmt.Sprintf("%s by %d; ", r.CIDR, r.Bits)
		}
	}
	if c.EC2 {
		text += "EC2"
	}
	return text
}

func TestGoodFlags(t *testing.T) {
	for args, want := range map[string]string{
		"--cluster-cidrs 10.0.0.0/16":                                                 "10.0.0.0/16 by 24; ",
		"--cluster-cidrs fd00::/32,10.0.0.0/16":                                       "fd00::/32 by 64; 10.0.0.0/16 by 24; ",
		"--cluster-cidrs fd00::/32 --cluster-cidrs 10.0.0.0/8, --primary-family ipv4": "10.0.0.0/8 by 24; fd00::/32 by 64; ",
		"--cluster-cidrs 10.0.0.0/26,fd00::/64 --node-cidr-mask-sizes 26,/112":        "10.0.0.0/26 by 26; fd00::/64 by 112; ",
		"--ipv6-source ec2-prefix":                                                    "EC2",
		"--ipv6-source ec2-prefix --cluster-cidrs 10.0.0.0/16":                        "10.0.0.0/16 by 24; EC2",
	} {
		c, err := Parse(strings.Fields(args), io.Discard)
		if got := describe(c); err != nil || got != want || !c.LeaderElect {
			t.Errorf("%s: got %s, %v; want %s", args, got, err, want)
		}
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	const pool = "--cluster-cidrs 10.0.0.0/16"
	for args, words := range map[string]string{
		"": "--cluster-cidrs --ipv6-source",
		pool + ",fd00::/48 --node-cidr-mask-sizes 24":        "--node-cidr-mask-sizes --cluster-cidrs one",
		pool + " --node-cidr-mask-sizes 24,64":               "--node-cidr-mask-sizes --cluster-cidrs one",
		pool + " --node-cidr-mask-sizes 8":                   "--node-cidr-mask-sizes /8 shorter 10.0.0.0/16",
		pool + " --node-cidr-mask-sizes 64":                  `--node-cidr-mask-sizes "64"`,
		pool + " --node-cidr-mask-sizes big":                 `--node-cidr-mask-sizes "big"`,
		pool + ",10.1.0.0/16":                                "--cluster-cidrs 10.0.0.0/16 10.1.0.0/16 family",
		pool + " --service-cidrs 10.96.0.0":                  `--service-cidrs "10.96.0.0"`,
		pool + " --service-cidrs 10.0.0.0/8":                 "--service-cidrs --cluster-cidrs",
		pool + " --primary-family ipv6":                      "--primary-family ipv6",
		pool + " --primary-family v4":                        `--primary-family "v4"`,
		pool + " --ipv6-source aws":                          `--ipv6-source "aws"`,
		pool + " --leader-elect false":                       `"false" --leader-elect=false`,
		pool + " --kube-api-qps NaN":                         "--kube-api-qps",
		"--cluster-cidrs 10.0.0.0/26":                        "--node-cidr-mask-sizes /24 shorter",
		"--cluster-cidrs 10.0.0.1/16":                        "--cluster-cidrs 10.0.0.0/16",
		"--cluster-cidrs ::ffff:10.0.0.0/112":                "--cluster-cidrs ::ffff:10.0.0.0/112",
		"--cluster-cidrs fd00::/48 --ipv6-source ec2-prefix": "--cluster-cidrs --ipv6-source",
		"--cluster-cidr 10.0.0.0/16":                         "cluster-cidr",
	} {
		_, err := Parse(strings.Fields(args), io.Discard)
		for word := range strings.FieldsSeq(words) {
			if !strings.Contains(fmt.Sprint(err), word) {
				t.Errorf("%s: %v lacks %s", args, err, word)
			}
		}
	}
}

func TestHelp(t *testing.T) {
	var help strings.Builder
	if _, err := Parse([]string{"--help"}, &help); !errors.Is(err, flag.ErrHelp) || !strings.Contains(help.String(), "\n  --primary-family ipv4|ipv6\n") {
		t.Fatal(err, help.String())
	}
}

func FuzzPools(f *testing.F) {
	f.Add("10.0.0.0/16,fd00::/32", "24,64")
	f.Add("0.0.0.0/0", "-1")
	f.Fuzz(func(t *testing.T, cidrs, masks string) {
		c, err := Parse([]string{"--cluster-cidrs", cidrs, "--node-cidr-mask-sizes", masks}, io.Discard)
		for _, p := range c.Pools {
			for _, r := range p.Ranges {
				if r = r.For(1); err == nil && (len(p.Ranges) > 2 || r.Bits < r.CIDR.Bits() || r.Bits > r.CIDR.Addr().BitLen()) {
					t.Fatal(c.Pools)
				}
			}
		}
	})
}

func TestEachDocumentedFlagExists(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/controller.md")
	if err != nil {
		t.Fatal(err)
	}
	var help strings.Builder
	_, _ = Parse([]string{"--help"}, &help) // TestHelp checks its error
	flags := regexp.MustCompile("(?m)^\\| `(--[a-z0-9-]+)").FindAllStringSubmatch(string(page), -1)
	if len(flags) < 5 {
		t.Fatalf("got the flags %v, want five or more", flags)
	}
	for _, flag := range flags {
		if !strings.Contains(help.String(), "  "+flag[1]) {
			t.Errorf("the docs show %s, and the help does not", flag[1])
		}
	}
}
