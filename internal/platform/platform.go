// Package platform is the one table of where each kind of node keeps things. It is
// the last resort: flags come first, then the runtime's own answer, then the configs
// and caches.
package platform

// The usual places, which most systems share.
const (
	ConfDir  = "/etc/cni/net.d"
	BinDir   = "/opt/cni/bin"
	CacheDir = "/var/lib/cni"

	// AntreaDataDir is where Antrea's agent runs its own host-local, whatever the
	// config in libcni's cache says.
	AntreaDataDir = "/run/antrea/cni/networks"
	// FlannelSubnetFile and FlannelSavedDir are the defaults of flannel's keys
	// subnetFile and dataDir. The second has the config of each ADD, for its DEL.
	FlannelSubnetFile = "/run/flannel/subnet.env"
	FlannelSavedDir   = "/var/lib/cni/flannel"
)

// System is a runtime, a distribution or a network plugin.
type System struct {
	Name string
	// Sockets speak CRI.
	Sockets []string
	// ConfDirs and BinDirs hold its CNI configs and plugins.
	ConfDirs, BinDirs []string
	// CacheDirs each hold a directory "results" of libcni's.
	CacheDirs []string
	// DataDirs are those that no config file names.
	DataDirs []string
}

// Systems returns the table. Those with directories of their own come first, as
// their nodes often have the usual directories too, unused.
func Systems() []System {
	const microK8s = "/var/snap/microk8s"
	return []System{
		// RKE2 has k3s's socket, and the usual directories. So does k3s without its flannel.
		{
			Name:     "k3s",
			Sockets:  []string{"/run/k3s/containerd/containerd.sock", "/run/k3s/cri-dockerd/cri-dockerd.sock"},
			ConfDirs: []string{"/var/lib/rancher/k3s/agent/etc/cni/net.d"},
			BinDirs:  []string{"/var/lib/rancher/k3s/data/cni", "/var/lib/rancher/k3s/data/current/bin"},
		},
		{
			Name: "MicroK8s", Sockets: []string{microK8s + "/common/run/containerd.sock"},
			ConfDirs: []string{microK8s + "/current/args/cni-network"},
			BinDirs:  []string{microK8s + "/current/opt/cni/bin"},
		},
		// OpenShift has /usr/libexec/cni too, which is read-only, and from which its plugins are copied.
		{Name: "OpenShift", ConfDirs: []string{"/etc/kubernetes/cni/net.d"}, BinDirs: []string{"/var/lib/cni/bin"}},
		{Name: "GKE", BinDirs: []string{"/home/kubernetes/bin"}},
		// AKS, Talos and kind have these too. kind's config names its data directory.
		{Name: "containerd", Sockets: []string{"/run/containerd/containerd.sock"}, ConfDirs: []string{ConfDir},
			BinDirs: []string{BinDir}, CacheDirs: []string{CacheDir}},
		{Name: "k0s", Sockets: []string{"/run/k0s/containerd.sock"}},
		{Name: "CRI-O", Sockets: []string{"/run/crio/crio.sock"}},
		{Name: "cri-dockerd", Sockets: []string{"/run/cri-dockerd.sock"}, CacheDirs: []string{"/var/lib/cni/cache"}},
		{Name: "Debian", BinDirs: []string{"/usr/lib/cni"}},
		{Name: "Fedora and RHEL", BinDirs: []string{"/usr/libexec/cni"}},
		{Name: "podman", BinDirs: []string{"/usr/local/libexec/cni", "/usr/local/lib/cni"}},
		{Name: "Multus", CacheDirs: []string{"/var/lib/cni/multus"}},
		{Name: "Nomad", DataDirs: []string{"/var/run/cni"}},
		{Name: "Antrea", DataDirs: []string{AntreaDataDir}},
	}
}

func column(of func(System) []string) (all []string) {
	for _, s := range Systems() {
		all = append(all, of(s)...)
	}
	return all
}

// Sockets returns those of every system.
func Sockets() []string { return column(func(s System) []string { return s.Sockets }) }

// ConfDirs returns those of every system.
func ConfDirs() []string { return column(func(s System) []string { return s.ConfDirs }) }

// BinDirs returns those of every system.
func BinDirs() []string { return column(func(s System) []string { return s.BinDirs }) }

// CacheDirs returns those of every system, the usual one first.
func CacheDirs() []string { return column(func(s System) []string { return s.CacheDirs }) }

// DataDirs returns those of every system.
func DataDirs() []string { return column(func(s System) []string { return s.DataDirs }) }
