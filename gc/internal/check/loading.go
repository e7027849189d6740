package check

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// This file has what a runtime makes of a directory of configs.

// load reports a file that libcni, and so a runtime, would not load.
func (r *Result) load(s *source) {
	var err error
	shape, ext := netconf.ShapeOf(s.text), filepath.Ext(s.file)
	meant := strings.TrimSuffix(s.file, ext)
	switch {
	case s.kind != "" || s.name != "" || !isConfig(s.file): // something other than a runtime reads it, or names it
		return
	case ext == ".conflist":
		_, err = libcni.NetworkConfFromFile(s.file)
		if err != nil && shape.IsPlugin {
			meant += ".conf"
		}
	default:
		_, err = libcni.NetworkPluginConfFromBytes(s.text)
		if err != nil && shape.IsList {
			meant += ".conflist"
		}
	}
	if err == nil {
		return
	}
	p := s.problem(NotLoaded, "", "the runtime cannot load it: "+err.Error(), "mend the file")
	if isConfig(meant) {
		p.Message += "; a list of plugins must be named .conflist, and one plugin .conf"
		if _, err := os.Lstat(meant); err == nil { // the move would overwrite it
			meant = s.file + ".disabled"
		}
		p.Remedy, p.Steps = "", []advice.Step{{"mv", s.file, meant}}
	}
	// Away from a node, a .json file may be an example that has yet to get its name.
	r.report(!s.spare && (ext != ".json" || r.facts != nil || !shape.IsList), p)
}

func isConfig(path string) bool {
	return slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(path))
}

// isSample reports whether a config is one that a runtime's package or manual brings.
func isSample(shape netconf.Shape) bool {
	return slices.Contains([]string{"containerd-net", "crio", "podman", "bridge", "lo"}, string(shape.Name)) ||
		shape.Main == "loopback"
}

// servesACluster reports whether a config is one of the usual pod networks, which give each node a range of its own.
func servesACluster(s *source, shape netconf.Shape) bool {
	plugins := []string{"flannel", "calico", "cilium-cni", "weave-net", "antrea", "aws-cni", "azure-vnet", "kube-ovn"}
	names := []string{"kindnet", "kuberouter", "kube-router", "kilo", "gke", "netd"}
	return slices.Contains(plugins, shape.Main) || strings.HasPrefix(shape.Main, "multus") ||
		slices.ContainsFunc(names, func(name string) bool { return strings.Contains(filepath.Base(s.file), name) })
}

// findWinners looks at each directory as a CRI runtime does, which uses only the first file. It marks the
// files that the runtime passes over and no pod uses, since what is wrong with those harms no pod.
func (r *Result) findWinners() {
	if r.facts != nil && r.facts.NoRuntime && !r.facts.ShowsKubernetes(r.facts.Context) {
		return // podman, nerdctl and Nomad use every file
	}
	byDir := map[string][]*source{}
	for _, s := range r.configs {
		if s.kind == "" && s.name == "" && isConfig(s.file) {
			byDir[filepath.Dir(s.file)] = append(byDir[filepath.Dir(s.file)], s)
		}
	}
	for _, dir := range slices.Sorted(maps.Keys(byDir)) {
		files := byDir[dir]
		slices.SortFunc(files, func(a, b *source) int { return strings.Compare(a.file, b.file) })
		r.findWinner(files)
	}
}

func (r *Result) findWinner(files []*source) {
	shapes, wanted := make([]netconf.Shape, len(files)), -1
	for i, s := range slices.Backward(files) {
		shapes[i] = netconf.ShapeOf(s.text)
		if servesACluster(s, shapes[i]) {
			wanted = i
		}
	}
	// A config that is the same on every node, in front of one that is not, has every node hand out the same addresses.
	isLocal := slices.Contains([]string{"bridge", "ptp", "loopback"}, shapes[0].Main)
	if wanted > 0 && isLocal {
		var steps []advice.Step
		for _, s := range files[:wanted] {
			s.spare = true
			steps = append(steps, advice.Step{"mv", s.file, s.file + ".disabled"})
		}
		r.fail(files[0].problem(Shadowed, "", fmt.Sprintf("it sorts first, so the runtime uses it and passes over %s; "+
			"every node with these files hands out the same addresses", files[wanted].file),
			"then delete the pods that it has started").then(steps...))
	} else if wanted > 0 || (wanted < 0 && r.facts != nil && !r.facts.NoRuntime) {
		wanted = 0
	}
	if wanted < 0 { // podman, nerdctl and Nomad use every file
		return
	}
	files[wanted].chosen = true
	behindMultus := strings.HasPrefix(shapes[wanted].Main, "multus")
	servesAllPods := servesACluster(files[wanted], shapes[wanted]) && !behindMultus
	for i, s := range files {
		isOther := servesACluster(s, shapes[i])
		if i <= wanted || (!isOther && !isSample(shapes[i]) && !servesAllPods) || r.hasReservations(shapes[i].Name) {
			continue
		}
		if isOther && behindMultus { // Multus hands over to the next one
			behindMultus, s.chosen = false, true
		} else if s.spare = true; isOther {
			r.warn(s.problem(Shadowed, "", "the runtime passes it over, since "+files[wanted].file+" sorts first",
				"remove the one of the two whose pod network is no longer installed"))
		}
	}
}

func (r *Result) hasReservations(name store.Network) bool {
	return r.facts != nil && slices.ContainsFunc(r.usage[name], func(u *node.Usage) bool { return len(u.Verdicts) > 0 })
}
