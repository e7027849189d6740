package main_test

import (
	"os/exec"
	"regexp"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func secondary(ipam string) string {
	return `{"cniVersion":"1.0.0","name":"storage","type":"macvlan","master":"eth1","ipam":{` + ipam + `}}`
}

func ipamRange(spec string) string {
	return "apiVersion: ipam-local.dev/v1alpha1\nkind: IPAMRange\nmetadata: {name: storage}\nspec: {" + spec + "}\n"
}

func TestCheckOfSharedRangesAndWhereabouts(t *testing.T) {
	const ranges, theirs = "ranges: [[{subnet: 10.1.0.0/24}]]", `"type":"whereabouts","range":"10.1.0.5-10.1.0.9/24"`
	definition := func(ipam string) string { return manifest("NetworkAttachmentDefinition", secondary(ipam)) }
	for _, c := range []struct {
		files
		codes, text string
	}{
		{files{"a.yaml": definition(`"type":"ipam-local","sharedRange":"storage"`), "b.yaml": ipamRange(ranges)}, "/", "IPAMRange storage is in order"},
		{files{"a.yaml": definition(`"type":"ipam-local","sharedRange":"storage","subnet":"10.1.0.0/24"`)}, "invalid-config/same-range-on-every-node", "cannot stand beside ipam.subnet"},
		{files{"b.yaml": ipamRange(ranges + ", cooldown: soon")}, "invalid-config/", "spec.cooldown"},
		{files{"b.yaml": ipamRange("")}, "invalid-config/", "spec.ranges"},
		{files{"a.yaml": definition(`"type":"ipam-local","range":"10.1.0.0/24","range_start":"10.1.0.5"`)}, "whereabouts-keys/", "kubectl ipam adopt"},
		{files{"a.yaml": definition(theirs), "b.yaml": ipamRange(ranges)}, "/overlap", "whereabouts' range 10.1.0.5-10.1.0.9"},
		{files{"a.yaml": definition(theirs), "b.yaml": ipamRange(ranges + ", whereabouts: {}")}, "/", "in order"},
		{files{"a.yaml": definition(theirs), "b.conf": secondary(`"type":"ipam-local","subnet":"10.1.0.0/28"`)}, "/overlap", "whereabouts' range"},
		{files{"a.yaml": definition(theirs + `,"exclude":["10.1.0.0/28"]`), "b.conf": secondary(`"type":"ipam-local","subnet":"10.1.0.0/28"`)}, "/", "in order"},
	} {
		codes, out := codesOf(t, exec.Command(Collector.Path(), "check", configDir(t, c.files)))
		Equal(t, out.String(), codes, c.codes)
		Contains(t, out.Stdout, c.text)
	}
}

func TestSameRangeOnEveryNodeGivesTheIPAMRange(t *testing.T) {
	dir := configDir(t, files{"a.yaml": manifest("NetworkAttachmentDefinition", secondary(`"type":"host-local","subnet":"10.1.0.0/24","rangeEnd":"10.1.0.9"`))})
	out := Run(t, exec.Command(Collector.Path(), "check", dir)).Stdout
	object := regexp.MustCompile(`or apply: (.*)`).FindStringSubmatch(out)
	Equal(t, out, len(object), 2)
	Contains(t, object[1], `"rangeEnd":"10.1.0.9"`)
	Equal(t, "the status of a check of "+object[1], Run(t, exec.Command(Collector.Path(), "check", configDir(t, files{"b.yaml": object[1]}))).Status, 0)
}

func TestCheckNamesAMissingLeaser(t *testing.T) {
	config := `{"cniVersion":"1.0.0","name":"net","plugins":[{"type":"ptp","ipam":{"type":"host-local","sharedRange":"storage"}}]}`
	_, out := codesOf(t, checkNode(t, files{"10-net.conflist": config}, NewRuntime(t).Flag()))
	Contains(t, out.Stdout, "no-leaser", "ipam-leaser is not running")
}

// After an adoption, a network's older pods have their addresses from whereabouts, and their DELs go there.
func TestNoFileIsRestoredForAnotherIPAM(t *testing.T) {
	for ipam, restored := range map[string]string{"whereabouts": "", "static": "", "calls-host-local": "10.0.0.9"} {
		n := NewNetwork(t, subnet)
		n.Add(t, "ours", NewNetNS(t))
		Equal(t, "the DEL's exit status", Run(t, n.Call(Del, "ours", nil).Command()).Status, 0)
		ns, cache := NewNetNS(t), t.TempDir()
		ns.Plug("10.0.0.9")
		config := `{"name":"net","plugins":[{"type":"macvlan","ipam":{"type":"` + ipam + `"}}]}`
		CacheEntry{Network: "net", ID: ID("old"), Namespace: "default", Pod: "old", NetNS: ns.Path, Config: config, Addrs: []string{"10.0.0.9"}}.Write(t, cache)
		Run(t, n.Collector("--cni-cache-dir", cache, NewRuntime(t, Sandbox{Pod: "old", Ready: true, Addrs: []string{"10.0.0.9"}}).Flag()))
		Equal(t, "reserved under "+ipam, n.Reserved(t), restored)
		ns.Destroy()
	}
}
