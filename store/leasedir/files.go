package leasedir

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/lease"
)

// open is os.OpenFile without Go's poller. That is of no use for a plain file, and each ADD would pay to set it up.
func open(path string, flags int) (*os.File, error) {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func readFile(path string) ([]byte, error) {
	f, err := open(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(f)
}

func writeFile(path string, data []byte) error {
	f, err := open(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Close())
}

// replace renames the new file into place, so that no reader finds a part of it.
func replace(path string, data []byte) error {
	staged := filepath.Join(filepath.Dir(path), "."+filepath.Base(path))
	err := writeFile(staged, data)
	if errors.Is(err, fs.ErrNotExist) {
		err = cmp.Or(os.MkdirAll(filepath.Dir(path), 0o700), writeFile(staged, data))
	}
	if err != nil {
		return err
	}
	return os.Rename(staged, path)
}

type document interface {
	lease.Identity | Lease | Request
}

func writeJSON[D document](path string, doc D) error {
	data, err := json.Marshal(doc)
	if err != nil {
		return err
	}
	return replace(path, data)
}

func readJSON[D document](path string) (doc D, _ error) {
	data, err := readFile(path)
	if err != nil {
		return doc, err
	}
	// Only a power cut leaves a part of a file, where /run outlasts a boot. What it said has ended with that boot.
	if err := json.Unmarshal(data, &doc); err != nil {
		return doc, fmt.Errorf("%s is cut short: %w", path, fs.ErrNotExist)
	}
	return doc, nil
}

// namesIn leaves out staged files. A directory that is not there has none.
func namesIn(path string) (names []string, _ error) {
	entries, err := os.ReadDir(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), ".") {
			names = append(names, e.Name())
		}
	}
	return names, err
}
