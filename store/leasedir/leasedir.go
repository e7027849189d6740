// Package leasedir is the directory through which the plugin and ipam-leaser talk. It lies under /run.
// Some machines keep that across a reboot, so each lease names its boot. docs/store.md has the format.
//
// No name here is for other programs.
package leasedir

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/store"
)

// Dir is one node's directory.
type Dir string

// Default is where the plugin looks.
const Default Dir = "/run/ipam-local"

const (
	identityName   = "identity"
	leaserName     = "leaser"
	troubleName    = "trouble"
	namesName      = "names"
	rangesName     = "ranges"
	namespacesName = "namespaces"
	leasesName     = "leases"
	requestsName   = "requests"
)

func (d Dir) path(parts ...string) string {
	return filepath.Join(string(d), filepath.Join(parts...))
}

// Make makes the directories that the leaser watches.
func (d Dir) Make() error {
	return errors.Join(
		os.MkdirAll(d.path(rangesName), 0o700), os.MkdirAll(d.path(leasesName), 0o700), os.MkdirAll(d.RequestsPath(), 0o700))
}

// ThisBoot returns the identity of the machine as this process sees it. Many boards have one firmware UUID, and
// machines that were cloned from one image share /etc/machine-id, so a machine is known only by both together.
func ThisBoot() lease.Identity {
	id := lease.Identity{Boot: string(store.SystemClock()().Boot)}
	firmware, _ := os.ReadFile("/sys/class/dmi/id/product_uuid") // many machines have none
	if installation := store.ThisMachine().ID; installation != "" {
		id.Machine = strings.TrimSpace(string(firmware)) + "/" + installation
	}
	return id
}

// SetIdentity is how the agent tells a leaser in a container which boot this is.
func (d Dir) SetIdentity(id lease.Identity) error {
	if old, err := d.Identity(); err == nil && old == id {
		return nil
	}
	return writeJSON(d.path(identityName), id)
}

// Identity returns what [Dir.SetIdentity] has written.
func (d Dir) Identity() (lease.Identity, error) {
	return readJSON[lease.Identity](d.path(identityName))
}

// BecomeLeaser waits until no other leaser works here. The caller must keep the file open.
func (d Dir) BecomeLeaser() (*os.File, error) {
	f, err := os.OpenFile(d.path(leaserName), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	for {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX); !errors.Is(err, unix.EINTR) {
			return f, err
		}
	}
}

// IsLeaser reports whether f, from [Dir.BecomeLeaser], is still the directory's.
func (d Dir) IsLeaser(f *os.File) bool {
	held, _ := f.Stat()
	named, _ := os.Stat(d.path(leaserName))
	return os.SameFile(held, named)
}

// HasLeaser reports whether one is running.
func (d Dir) HasLeaser() bool {
	f, err := os.Open(d.path(leaserName))
	if err != nil {
		return false
	}
	defer f.Close()
	return errors.Is(unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// SetTrouble says why the leaser is out of touch with the cluster, or with "" that it is not.
func (d Dir) SetTrouble(why string) error {
	if d.Trouble() == why {
		return nil
	}
	return replace(d.path(troubleName), []byte(why))
}

// Trouble returns what [Dir.SetTrouble] has written.
func (d Dir) Trouble() string {
	why, _ := os.ReadFile(d.path(troubleName)) // a leaser that was never in trouble has written none
	return string(why)
}

// NoteName notes the node's name, and returns the others that it has had during this boot.
func (d Dir) NoteName(boot, name string) (earlier []string, _ error) {
	if err := replace(d.path(namesName, boot, name), nil); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(d.path(namesName, boot))
	for _, entry := range entries {
		if entry.Name() != name {
			earlier = append(earlier, entry.Name())
		}
	}
	return earlier, err
}
