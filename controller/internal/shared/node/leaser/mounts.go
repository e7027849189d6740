package leaser

import (
	"fmt"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
)

// mounts notices that a directory which is mounted into the leaser's container has been removed or moved on the host.
// The container would go on seeing the old one, while the plugin makes another.
type mounts struct {
	// roots has the host's path of each mount by its ID, as it was first seen.
	roots     map[int]string
	checkedAt map[string]time.Time
}

func (m *mounts) check(dataDir string) error {
	if time.Since(m.checkedAt[dataDir]) < idlePause {
		return nil
	}
	if m.roots == nil {
		m.roots, m.checkedAt = map[int]string{}, map[string]time.Time{}
	}
	m.checkedAt[dataDir] = time.Now()
	above, err := mountinfo.GetMounts(mountinfo.ParentsFilter(dataDir))
	for _, mount := range above {
		if first, isKnown := m.roots[mount.ID]; strings.HasSuffix(mount.Root, "//deleted") || (isKnown && first != mount.Root) {
			return fmt.Errorf("%s has been removed or moved on the host: %w", mount.Mountpoint, ErrStartAgain)
		}
		m.roots[mount.ID] = mount.Root
	}
	return err
}
