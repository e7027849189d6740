package leaser

import (
	"fmt"
	"os"
	"strings"
	"time"
)

// mounts notices that a directory which is mounted into the leaser's container has been removed or moved on the host.
// The container would go on seeing the old one, while the plugin makes another.
type mounts struct {
	// roots has the host's path of each mount by its ID, as it was first seen.
	roots     map[string]string
	checkedAt map[string]time.Time
}

func (m *mounts) check(dataDir string) error {
	if time.Since(m.checkedAt[dataDir]) < idlePause {
		return nil
	}
	if m.roots == nil {
		m.roots, m.checkedAt = map[string]string{}, map[string]time.Time{}
	}
	m.checkedAt[dataDir] = time.Now()
	table, err := os.ReadFile("/proc/self/mountinfo")
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		id, root, point := fields[0], fields[3], fields[4]
		if !strings.HasPrefix(dataDir+"/", point+"/") {
			continue
		}
		if first, isKnown := m.roots[id]; strings.HasSuffix(root, "//deleted") || (isKnown && first != root) {
			return fmt.Errorf("%s has been removed or moved on the host: %w", point, ErrStartAgain)
		}
		m.roots[id] = root
	}
	return err
}
