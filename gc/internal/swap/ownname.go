package swap

import (
	"bytes"
	"context"
	"errors"
	"os"
)

// This file puts ipam-local under its own name in the runtime's first directory, for configs that have that type.

const (
	ownName = "ipam-local"
	// providedName marks that there was none before an agent put it there.
	providedName = ".ipam-local.by-agent"
)

// Install copies the binary at source there.
func (p SearchPath) Install(ctx context.Context, source string) error {
	_, err := p.install(ctx, source, false)
	return err
}

// Provide is Install for an agent. It reports whether that changed anything.
func (p SearchPath) Provide(ctx context.Context, source string) (bool, error) {
	return p.install(ctx, source, true)
}

func (p SearchPath) install(ctx context.Context, source string, byAgent bool) (bool, error) {
	d := Dir(p.Runtime[0])
	binary, err := os.ReadFile(source)
	if present, _ := os.ReadFile(d.path(ownName)); err != nil || bytes.Equal(present, binary) {
		return false, err
	}
	if err := os.MkdirAll(string(d), 0o755); err != nil {
		return false, err
	}
	return true, d.change(ctx, func() error {
		err := d.stage(binary)
		if err == nil {
			err = verify(ctx, d.path(stagedName))
		}
		if err == nil && byAgent && !d.has(ownName) {
			err = d.mark(providedName)
		}
		if err != nil {
			return errors.Join(err, d.remove(stagedName))
		}
		return os.Rename(d.path(stagedName), d.path(ownName))
	})
}

// Withdraw removes it if an agent has put it there, and reports whether it did.
func (p SearchPath) Withdraw(ctx context.Context) (bool, error) {
	d := Dir(p.Runtime[0])
	if !d.has(providedName) {
		return false, nil
	}
	return true, d.change(ctx, func() error { return d.remove(ownName, providedName) })
}
