package swap

import (
	"context"
	"errors"
	"os"
	"slices"
)

// SearchPath are the directories in which plugins are sought.
type SearchPath struct {
	// Runtime are the runtime's, in its order. There is at least one.
	Runtime []string
	// Multus are where Multus looks before those.
	Multus []string
}

// dirs returns each directory whose host-local is run. The first is the runtime's.
func (p SearchPath) dirs() []Dir {
	first := func(name string) int {
		return slices.IndexFunc(p.Runtime, func(dir string) bool { return Dir(dir).has(name) })
	}
	at := first(hostLocal)
	if at < 0 {
		at = max(first(stockName), 0)
	}
	dirs := []Dir{Dir(p.Runtime[at])}
	for _, dir := range p.Multus {
		isSame := func(other Dir) bool {
			a, _ := os.Stat(dir)
			b, _ := os.Stat(string(other))
			return os.SameFile(a, b)
		}
		if Dir(dir).has(hostLocal, stockName) && !slices.ContainsFunc(dirs, isSame) {
			dirs = append(dirs, Dir(dir))
		}
	}
	return dirs
}

// Trial is how an agent tries the plugin at a path, before that gets the name host-local.
type Trial func(ctx context.Context, path string) error

// Enable puts the binary at source in host-local's place, and reports whether that
// changed anything. If agent is set, a later agent in another mode takes it out again.
func (p SearchPath) Enable(ctx context.Context, source string, agent Trial) (bool, error) {
	binary, err := os.ReadFile(source)
	if err != nil {
		return false, err
	}
	return p.inEach(func(d Dir) (bool, error) { return d.enable(ctx, binary, agent) })
}

// All returns the directories in which a plugin is sought, in order.
func (p SearchPath) All() []string { return slices.Concat(p.Runtime, p.Multus) }

// Disable restores what was there before [SearchPath.Enable], and reports whether that changed anything.
func (p SearchPath) Disable(ctx context.Context) (bool, error) {
	return p.inEach(func(d Dir) (bool, error) { return d.disable(ctx) })
}

func (p SearchPath) inEach(do func(Dir) (bool, error)) (changed bool, errs error) {
	for _, d := range p.dirs() {
		here, err := do(d)
		changed, errs = changed || here, errors.Join(errs, err)
	}
	return changed, errs
}

// Enabled reports whether the runtime runs ipam-local for the type host-local.
func (p SearchPath) Enabled() bool { return isOurs(p.dirs()[0].path(hostLocal)) }

// Find returns the path of the plugin that is run for a type, or "".
func (p SearchPath) Find(plugin string) string {
	for _, dir := range p.All() {
		if Dir(dir).has(plugin) {
			return Dir(dir).path(plugin)
		}
	}
	return ""
}
