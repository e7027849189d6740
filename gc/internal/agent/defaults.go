package agent

import (
	"os"
	"path/filepath"

	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// The agent's files beside the node's defaults file.
const (
	// defaultsMark says that the file is the agent's. adminsDefaults keeps the one that was there before.
	defaultsMark   = netconf.DefaultsFile + ".by-agent"
	adminsDefaults = netconf.DefaultsFile + ".before-agent"
	stagedDefaults = netconf.DefaultsFile + ".new"
)

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// keepDefaults makes the node's file equal to text. An empty text takes the agent's file away, and never an admin's.
func keepDefaults(text string) (changed bool, err error) {
	if text == "" {
		return exists(defaultsMark), removeDefaults()
	}
	if present, _ := os.ReadFile(netconf.DefaultsFile); string(present) == text && exists(defaultsMark) {
		return false, nil
	}
	if err := os.MkdirAll(filepath.Dir(netconf.DefaultsFile), 0o755); err != nil {
		return false, err
	}
	if !exists(defaultsMark) {
		if err := os.Link(netconf.DefaultsFile, adminsDefaults); err != nil && exists(netconf.DefaultsFile) &&
			!exists(adminsDefaults) {
			return false, err
		}
		if err := os.WriteFile(defaultsMark, nil, 0o644); err != nil {
			return false, err
		}
	}
	if err := os.WriteFile(stagedDefaults, []byte(text), 0o644); err != nil {
		return false, err
	}
	return true, os.Rename(stagedDefaults, netconf.DefaultsFile)
}

func removeDefaults() error {
	if !exists(defaultsMark) {
		return nil
	}
	// The mark goes between the two, so that a run which is repeated never takes the admin's file for its own.
	for _, path := range []string{stagedDefaults, netconf.DefaultsFile, defaultsMark} {
		if err := os.Remove(path); err != nil && exists(path) {
			return err
		}
	}
	if exists(adminsDefaults) {
		return os.Rename(adminsDefaults, netconf.DefaultsFile)
	}
	_ = os.Remove(filepath.Dir(netconf.DefaultsFile)) // unless it has something else
	return nil
}
