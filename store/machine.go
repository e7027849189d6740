package store

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Machine tells the nodes apart that share a data directory. Either field is empty if it is unknown.
type Machine struct {
	// ID is the text of /etc/machine-id.
	ID, Hostname string
}

// ThisMachine reads the machine's ID and host name.
func ThisMachine() Machine {
	var name unix.Utsname
	_ = unix.Uname(&name) // the name is then empty
	return Machine{ID: readID("/etc/machine-id"), Hostname: unix.ByteSliceToString(name.Nodename[:])}
}

// readID returns the text of a file of one short line, or "".
func readID(path string) string {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var buf [64]byte
	n, _ := unix.Read(fd, buf[:])
	return strings.TrimSpace(string(buf[:max(n, 0)]))
}

// Known is false for the machine in a record of format 1 or 2.
func (m Machine) Known() bool { return m != Machine{} }

// Is reports whether m and other are one machine. A machine may be renamed, or get a new ID at each
// boot, so in a data directory of its own one match is enough. In a shared one both must match,
// since machines that were cloned from one image often share an ID.
func (m Machine) Is(other Machine, isShared bool) bool {
	if isShared {
		return m == other
	}
	return (m.ID != "" && m.ID == other.ID) || m.Hostname == other.Hostname
}

// networkFilesystems has the magic numbers of those that several machines can mount at once.
var networkFilesystems = [...]uint32{
	unix.NFS_SUPER_MAGIC, unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC,
	unix.V9FS_MAGIC, unix.AFS_SUPER_MAGIC, unix.AFS_FS_MAGIC, unix.CODA_SUPER_MAGIC, unix.OCFS2_SUPER_MAGIC,
	unix.FUSE_SUPER_MAGIC, // also virtiofs and GlusterFS
	0x01161970,            // GFS2
	0x0bd00bd0,            // Lustre
	0x47504653,            // GPFS
	0x19830326,            // BeeGFS
	0x786f4256,            // VirtualBox's shared folders
}

func (d *dir) onNetworkFS() bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(d.fd, &fs) == nil && slices.Contains(networkFilesystems[:], uint32(fs.Type))
}
