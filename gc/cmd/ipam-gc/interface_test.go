package main_test

import (
	"os/exec"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestBinariesLinkTheSpecifiedLibraries(t *testing.T) {
	for _, binary := range []Binary{Plugin, Collector} {
		Contains(t, Run(t, exec.Command("go", "version", "-m", binary.Path())).Stdout,
			"containernetworking/cni\t", "containernetworking/plugins\t", "alexflint/go-filemutex\t", "vishvananda/netns\t")
	}
}
