package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// trialTimeout is for one config.
const trialTimeout = 20 * time.Second

// trial returns what tries a plugin on each config that the node's pods use, in a scratch
// directory and netns. A config on which the present plugin fails too proves nothing.
func trial(n *node.Node, present string) func(context.Context, string) error {
	configs := slices.DeleteFunc(slices.Clone(n.Configs),
		func(c node.Config) bool { return c.Ours || c.Main == "antrea" })
	// A node may have no config yet, and a broken build must not wait for one.
	const plain = `{"cniVersion":"1.0.0","name":"trial","ipam":{"type":"host-local","subnet":"192.0.2.0/24"}}`
	uses, _ := netconf.Uses([]byte(plain))
	configs = append(configs, node.Config{Usage: uses[0], File: "a sample config"})
	return func(ctx context.Context, plugin string) error {
		for i, c := range configs {
			if err := tryConfig(ctx, plugin, c.Usage); err != nil &&
				(i == len(configs)-1 || tryConfig(ctx, present, c.Usage) == nil) {
				return fmt.Errorf("it fails on %s: %w", c.File, err)
			}
		}
		return nil
	}
}

// tryConfig makes an ADD and a DEL, and checks the files after each.
func tryConfig(ctx context.Context, plugin string, use netconf.Usage) error {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	dir, err := os.MkdirTemp("/run", "ipam-trial")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	sandbox, err := scratchNetNS()
	if err != nil {
		return err
	}
	defer sandbox.Close()
	subnetFile, _ := use.FlannelFiles()
	config := use.AsCalled(dir, node.FlannelSubnets(subnetFile))
	files, err := store.Open(dir, use.Network, store.SystemClock())
	if err != nil {
		return err
	}
	for _, verb := range []string{"ADD", "DEL"} {
		cmd := exec.CommandContext(ctx, plugin)
		cmd.Args[0], cmd.Stdin, cmd.ExtraFiles = "host-local", bytes.NewReader(config), []*os.File{sandbox}
		cmd.Env = []string{
			"CNI_COMMAND=" + verb, "CNI_CONTAINERID=trial", "CNI_IFNAME=eth0",
			"CNI_NETNS=/proc/self/fd/3", "CNI_PATH=/",
		}
		// In a netns of its own, the plugin meets none of the node's pods, whose addresses it would refuse.
		cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}, time.Second
		out, err := cmd.CombinedOutput()
		reserved, _ := files.Addresses()
		isAnswered := func(a netip.Addr) bool { return bytes.Contains(out, []byte(`"`+a.String()+"/")) }
		switch {
		case err != nil:
			return fmt.Errorf("%s: %w: %.300s", verb, err, strings.Join(strings.Fields(string(out)), " "))
		case verb == "ADD" && !slices.ContainsFunc(reserved, isAnswered):
			return errors.New("ADD answers with no address that it has reserved")
		case verb == "DEL" && len(reserved) > 0:
			return errors.New("DEL leaves the address reserved")
		}
	}
	return nil
}

// scratchNetNS lasts as long as the file is open.
func scratchNetNS() (*os.File, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return nil, err
	}
	defer home.Close()
	scratch, err := netns.New()
	if err != nil {
		return nil, fmt.Errorf("make a scratch netns: %w", err)
	} else if err := netns.Set(home); err != nil { // the collection would look at the wrong netns
		panic(fmt.Errorf("return from the scratch netns: %w", err))
	}
	return os.NewFile(uintptr(scratch), "scratch netns"), nil
}
