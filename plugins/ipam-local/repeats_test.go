package main_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// A template may write a key that the admin has written too, in other letters, or write null or nothing for a value.
func TestRepeatedKeysReadAsInHostLocal(t *testing.T) {
	UseDefaultPaths(t)
	root := t.TempDir()
	inIPAM := []string{
		`"subnet":"10.0.0.0/24"`, `"Subnet":"10.0.0.0/25"`, `"rangeStart":"10.0.0.9"`, `"RANGESTART":null`, `"gateway":"10.0.0.7"`,
		`"Gateway":null`, `"rangeEnd":""`, `"dataDir":"` + root + `/a"`, `"DataDir":"` + root + `/b"`, `"datadir":null`,
		`"ranges":[[{"subnet":"10.1.0.0/24","gateway":"10.1.0.9"}],[{"subnet":"fd00::/64"}]]`, `"Ranges":[[{"subnet":"10.1.0.0/25"}]]`,
		`"ranges":null`, `"routes":[{"dst":"0.0.0.0/0","gw":"10.0.0.1"}]`, `"Routes":[{"dst":"10.9.0.0/16"}]`, `"routes":null`,
		`"sharedRange":""`, `"cooldown":""`, `"exclude":""`,
	}
	atTop := []string{
		`"ipam":null`, `"args":{"cni":{"ips":["10.0.0.50"]}}`, `"Args":{"cni":{}}`, `"args":{"cni":{"ips":null}}`, `"args":null`,
		`"runtimeConfig":{"ipRanges":[[{"subnet":"10.2.0.0/24"}]]}`, `"RuntimeConfig":{"ips":["10.2.0.60"]}`, `"runtimeConfig":null`,
		`"runtimeConfig":{"ipRanges":null}`,
	}
	// outcome also says where the files went.
	outcome := func(plugin Binary, config string) string {
		reply := Call{Binary: plugin, Verb: Add, ID: ID("a"), Config: config}.Run(t)
		var made []string
		for _, dir := range []string{root + "/a", root + "/b", "/var/lib/cni/networks"} {
			files, _ := filepath.Glob(dir + "/net/[1f]*") // the pattern is valid
			made = append(made, files...)
			Must(t, os.RemoveAll(dir))
		}
		if reply.Code != 0 {
			return "refused"
		}
		return fmt.Sprint(reply.Stdout, made)
	}
	random, granted := rand.New(rand.NewPCG(31, 15)), 0
	for range Scale(200) {
		members := []string{`"cniVersion":"1.0.0"`, `"name":"net"`}
		for _, key := range []string{"IPAM", "ipam", ""} {
			if random.IntN(2) == 0 {
				members = append(members, atTop[random.IntN(len(atTop))])
			}
			var keys []string
			for range 1 + random.IntN(4) {
				keys = append(keys, inIPAM[random.IntN(len(inIPAM))])
			}
			if key != "" {
				members = append(members, fmt.Sprintf(`%q:{%s}`, key, strings.Join(keys, ",")))
			}
		}
		config := "{" + strings.Join(members, ",") + "}"
		want := outcome(HostLocal, config)
		Equal(t, config, outcome(Plugin, config), want)
		if want != "refused" {
			granted++
		}
	}
	Equal(t, "many configs are valid", granted > 50, true)
}

func TestKeyRepeatedWithoutEndIsRefused(t *testing.T) {
	n := NewNetwork(t, small).WithTop(strings.Repeat(`"ipam":{},`, 20) + `"type":"bridge"`)
	refused(t, n.Call(Add, "a", nil), 7, "one key more than 16 times")
}
