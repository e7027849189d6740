//go:build e2e

package e2e

import (
	"fmt"
	"runtime"
	"strings"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// brokenADD answers VERSION as the real plugin does, and fails every ADD.
const brokenADD = `sed 's/a, err := p.parse(args)/a, err := p.parse(args); err = io.ErrUnexpectedEOF/' $add >$NODE/add.go
	echo "{\"Replace\":{\"$PWD/$add\":\"$NODE/add.go\"}}" >$NODE/overlay.json; export GOFLAGS=-overlay=$NODE/overlay.json`

// inClone starts a script in a clone. Each further system would take the compiler minutes, and make lint
// checks that our code suits them.
const inClone = "cd $NODE/clone; export MAKEFLAGS= SOURCE_DATE_EPOCH=1 COSIGN_PASSWORD= PLATFORMS=linux/" + runtime.GOARCH + "; "

// startRegistry also makes a clone and a signing key. The machine has no route out.
func (f *fleet) startRegistry() {
	f.sh(clone + `mkdir .tools; ln -sfn "$TESTBED_ROOT"/.tools/{conda,kube,nfpm} $NODE/clone/.tools/
		go build -C "$TESTBED_ROOT"/scripts/image -o $NODE/ ./registry; cd $NODE; COSIGN_PASSWORD= cosign generate-key-pair`)
	f.daemon("registry", "$NODE/registry")
}

// release pushes and signs one, and verifies it as the docs do.
func (f *fleet) release() {
	f.startRegistry()
	f.sh(inClone + "make -s release ARCHES=" + runtime.GOARCH + " KEY=$NODE/cosign.key PUSH=" + registry)
	f.dist = f.dir + "/clone/dist"

	files := f.sh("ls " + f.dist)
	Contains(f.t, files, "linux-"+runtime.GOARCH+".tar.gz", "ipam.yaml", ".rpm")
	for _, name := range []string{"ipam-agent", "ipam-controller", "ipam-local", "kubectl-ipam"} {
		Contains(f.t, readFile(f.t, f.dist+"/"+name+"-"+f.version+".spdx.json"), "golang.org/x/sys")
	}
	for _, name := range []string{"agent", "controller"} {
		pinned := registry + "/ipam-" + name + ":" + f.version + "@" + strings.TrimSpace(readFile(f.t, f.dist+"/ipam-"+name+".digest"))
		Contains(f.t, readFile(f.t, f.dist+"/ipam-"+name+".yaml"), pinned)
	}
	Contains(f.t, f.sh("cd $NODE; tar -xf "+f.dist+"/kubectl-ipam-*-linux-"+runtime.GOARCH+".tar.gz; ./kubectl-ipam --version")+"\n", " "+f.version+"\n")

	verify := "cd " + f.dist + "; cp $NODE/cosign.pub .; REPOSITORY=" + registry + " VERSION=" + f.version + "; "
	blocks := CodeBlocks(f.t, "docs/releases.md", "sh")
	verify += blocks[len(blocks)-1]
	Contains(f.t, f.sh(verify), "ipam.yaml: OK", "docker-manifest-digest")
	f.sh("echo >>" + f.dist + "/SHA256SUMS")
	_, err := f.try(verify)
	Contains(f.t, fmt.Sprint(err), "signature")

	f.others = map[string]string{}
	for name, prepare := range map[string]string{"next": ":", "broken": "add=plugins/ipam-local/internal/ipam/add.go; " + brokenADD} {
		f.sh(inClone + prepare + "; make -s image VERSION=1.99.0 IMAGE_TAG=" + name + " IMAGES=agent ARCHES=" + runtime.GOARCH + " PUSH=" + registry + " OUT=$NODE/agent-" + name)
		f.others[name] = f.sh("cat $NODE/agent-" + name + "/ipam-agent.digest")
	}
}
