package check

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc/internal/flannel"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file checks the programs and the files that an ADD needs.

func (r *Result) ipamPlugin() {
	f, enable := r.facts, advice.Own("plugin", "enable")
	if stock, _ := f.Plugin.NotSwapped(); f.Plugin.Drifted() {
		r.fail(onNode(Drift, "something has put host-local back at "+stock.Path+", where ipam-local was", "").then(enable))
	}
	for _, n := range r.networks {
		binary := f.Plugin.HostLocal
		if n.Ours {
			binary = f.Plugin.IPAMLocal
		}
		ignored := n.OurKeysInUse()
		if binary.Kind == output.HostLocal && !f.Defaults.IsEmpty() && n.Main != "antrea" && !n.spare {
			r.warn(Problem{Code: StockIgnores, File: netconf.DefaultsFile,
				Message: "host-local does not read it"}.then(enable))
		}
		switch _, broken := r.versionsOf(binary.Path); {
		case !n.Named || n.Main == "antrea" || n.spare: // which IPAM it runs is its own affair
		case binary.Kind == output.NoProgram && n.Ours:
			r.fail(n.problem(NoPlugin, "ipam.type",
				"the runtime's plugin directory has no ipam-local, so no pod can start", "").
				then(LinkSteps(f.Plugins.Runtime)...))
		case binary.Kind == output.NoProgram:
			r.fail(n.problem(NoPlugin, "ipam.type", "there is no "+binary.Path+", so no pod can start", "").
				then(enable))
		case broken != nil && !n.Ours:
			r.fail(n.problem(NoPlugin, "ipam.type",
				binary.Path+" does not work, so no pod can start: "+broken.Error(), "").
				then(enable))
		case binary.Kind == output.HostLocal && len(ignored) > 0:
			r.fail(n.problem(StockIgnores, "ipam", "host-local serves this config, and does not know "+
				strings.Join(ignored, ", "), "").then(enable))
		default:
			r.pass(fmt.Sprintf("network %s is served by %s, version %s, at %s", n.Network, binary.Kind, binary.Version,
				binary.Path))
		}
	}
}

// LinkSteps make the type ipam-local work in the first of the runtime's plugin directories.
func LinkSteps(binDirs []string) []advice.Step {
	source, err := swap.FindSource(binDirs)
	target := filepath.Join(binDirs[0], "ipam-local")
	mkdir := advice.Step{"mkdir", "-p", binDirs[0]}
	switch {
	case err != nil:
		return []advice.Step{{"make", "install", "CNI_BIN_DIR=" + binDirs[0]}}
	case strings.HasPrefix(source, "/proc/"): // it is in the agent's image, which only this program can reach
		return []advice.Step{advice.Own("plugin", "install")}
	}
	return []advice.Step{mkdir, {"ln", "-s", source, target}}
}

// answer is what a plugin said to VERSION.
type answer struct {
	versions []string
	err      error
}

// versionsOf runs each plugin once.
func (r *Result) versionsOf(path string) ([]string, error) {
	a, asked := r.answers[path]
	if !asked {
		a.versions, a.err = swap.Versions(r.facts.Context, path, filepath.Base(path))
		r.answers[path] = a
	}
	return a.versions, a.err
}

// otherPlugins checks those of a config that is in use.
func (r *Result) otherPlugins(s *source) {
	f, shape := r.facts, netconf.ShapeOf(s.text)
	if f.runsLoopback() && f.Plugins.Find("loopback") == "" {
		r.fail(s.problem(NoPlugin, "",
			fmt.Sprintf(`there is no plugin "loopback" in %s, and %s runs it for every pod, so none can start`,
				strings.Join(f.Plugins.Runtime, " or "), f.Runtime.Name),
			"install the CNI plugins there"))
	}
	uses, _ := netconf.Uses(s.text) // lint has reported any error
	for _, use := range uses {
		if use.Main == "flannel" {
			shape.Plugins = append(shape.Plugins, use.FlannelDelegate())
		}
	}
	for _, other := range netconf.Others(s.text) {
		if name := other.IPAMType(); name != "" && rehearsal.MakesInterface(other.Main) { // others may have it built in
			shape.Plugins = append(shape.Plugins, name)
		}
	}
	for _, name := range shape.Plugins {
		path := f.Plugins.Find(name)
		if path == "" {
			r.report(f.PluginsAreCertain,
				s.problem(NoPlugin, "type",
					fmt.Sprintf("there is no plugin %.40q in %s, so no pod can start",
						name, strings.Join(f.Plugins.Runtime, " or ")),
					"install the CNI plugins there"))
		} else if versions, err := r.versionsOf(path); err != nil {
			r.report(f.PluginsAreCertain,
				s.problem(NoPlugin, "type", path+" does not work, so no pod can start: "+err.Error(),
					"install it again"))
		} else if shape.Version != "" && !slices.Contains(versions, shape.Version) {
			newest := versions[len(versions)-1]
			r.fail(s.problem(OldPlugin, "cniVersion",
				fmt.Sprintf("%s knows the spec only up to %s, so no pod can start", path, newest),
				"or install newer CNI plugins instead").then(replaceIn(s.file, `"`+shape.Version+`"`, `"`+newest+`"`)))
		}
	}
}

func (r *Result) neededFiles(n network) {
	if _, err := os.Stat(n.DataDir + "/."); errors.Is(err, unix.ENOTDIR) {
		r.fail(n.problem(DataDir, "ipam.dataDir", n.DataDir+" is no directory, so no pod can start",
			"name another, or move the file that is in the way"))
	}
	if link, target := brokenLinkIn(filepath.Join(n.DataDir, string(n.Network))); link != "" {
		r.fail(n.problem(DataDir, "ipam.dataDir", link+" is a link to "+target+", which leads nowhere, so no pod can start",
			"mount or make what it should lead to, or remove the link"))
	}
	if subnetFile, _ := n.FlannelFiles(); n.Main == "flannel" && len(flannel.Read(subnetFile).Subnets) == 0 {
		r.fail(n.problem(NoFile, "subnetFile", subnetFile+" has no subnet, so no pod can start",
			"see why flannel's pod has not written it\nit needs the Node's podCIDR, inside its own Network"))
	}
}

// brokenLinkIn returns the symbolic link on the way to path that leads nowhere, and its text. ADD can make no directory there.
func brokenLinkIn(path string) (link, target string) {
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		_, err := os.Stat(path)
		if !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ELOOP) {
			break
		}
		if target, err := os.Readlink(path); err == nil {
			return path, target
		}
	}
	return "", ""
}

// dataDir checks that an ADD could write a reservation, and take the lock.
func (r *Result) dataDir(u *node.Usage) {
	var st unix.Statfs_t
	dir := u.Store.Dir()
	name := "network " + string(u.Store.Network())
	for unix.Statfs(dir, &st) != nil && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	switch {
	case st.Flags&unix.ST_RDONLY != 0:
		r.fail(onNode(DataDir, dir+" is read-only, so "+name+" can start no pod",
			"see in dmesg whether the disk has failed, or set ipam.dataDir"))
	case (st.Blocks > 0 && st.Bfree == 0) || (st.Files > 0 && st.Ffree == 0):
		r.fail(onNode(DataDir, "the filesystem of "+dir+" has no free blocks or inodes, so "+name+" can start no pod",
			"make room on it"))
	}
	if u.Store.LockIsStuck(r.facts.Context) {
		lock := filepath.Join(u.Store.Dir(), "lock")
		r.fail(onNode(LockHeld, "a process does not let go of "+lock+", so every ADD and DEL waits",
			"end the process that lslocks names for that file"))
	}
}

// defaults reports what is wrong with a defaults file.
func (r *Result) defaults(file string, errs []netconf.DefaultsError) {
	for _, e := range errs {
		p := Problem{Code: BadDefaults, File: file, Key: e.Key, Message: e.What + "; the whole file is ignored",
			Remedy: e.Want}
		if e.Line > 0 {
			p.Message = fmt.Sprintf("line %d: %s", e.Line, p.Message)
		}
		if meant := nearest(e.Unknown, e.Known); meant != "" {
			p.Remedy = fmt.Sprintf("did you mean %q?", meant)
		}
		r.fail(p)
	}
}
