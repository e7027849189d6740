package node

import (
	"cmp"
	"path/filepath"
	"slices"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/cachefile"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/store"
)

// Dependents says what would fail if the binary named ipam-local were removed. flannel,
// Multus and CRI-O send a DEL with the config that they saved at the ADD, so a pod can
// need the binary long after the config files have stopped naming it.
func (n *Node) Dependents(report *gc.Report) (reasons []string) {
	savedDirs := []string{platform.FlannelSavedDir}
	for _, c := range n.Configs {
		if c.Ours {
			reasons = append(reasons, c.File+" still names ipam-local, so no pod could start; change it to host-local")
		}
		if c.Main == "flannel" {
			_, dir := c.FlannelFiles()
			savedDirs = append(savedDirs, dir)
		}
	}
	pods := map[store.ContainerID]string{}
	for _, network := range report.Networks {
		for _, f := range network.Findings {
			if f.Verdict != gc.Leaked {
				pods[f.Owner.ID] = cmp.Or(pods[f.Owner.ID], ident.FullName(f.Pod), string(f.Owner.ID))
			}
		}
	}
	// The runtime sends a DEL for each sandbox that it lists, even one whose address has been freed.
	for s := range report.Sandboxes() {
		pods[s.ID] = cmp.Or(ident.FullName(s.Pod), string(s.ID))
	}
	note := func(id store.ContainerID, file string) {
		if pod, running := pods[id]; running {
			reasons = append(reasons, "pod "+pod+" could not stop, as its DEL would use "+file+
				", which names ipam-local; delete the pod first")
			delete(pods, id)
		}
	}
	for _, dir := range distinct(savedDirs) {
		for _, saved := range readSavedConfigs(dir) {
			if saved.Ours {
				note(store.ContainerID(filepath.Base(saved.File)), saved.File)
			}
		}
	}
	for _, entry := range n.Cache {
		// containerd itself sends a DEL with today's config.
		byContainerd := n.Runtime.Name == "containerd" && filepath.Dir(entry.File) == platform.CacheDir+"/results"
		if _, running := pods[entry.Owner.ID]; running && !byContainerd && namesOurs(entry.File) {
			note(entry.Owner.ID, entry.File)
		}
	}
	return reasons
}

func namesOurs(cacheFile string) bool {
	f, err := cachefile.Read(cacheFile)
	if err != nil {
		return false
	}
	uses, _ := netconf.Uses(f.Config)
	return slices.ContainsFunc(uses, func(use netconf.Usage) bool { return use.Ours })
}
