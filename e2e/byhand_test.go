//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

const (
	// clusterVar has the images' tag. With it, this program is `make cluster`, and runs no test.
	clusterVar = "E2E_CLUSTER"
	// listenerVar has the descriptor of a socket on the machine's loopback, which is the way in from the user's shell.
	listenerVar = "E2E_CLUSTER_LISTENER"
)

func runClusterByHand() {
	if os.Getenv(listenerVar) == "" {
		socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0) // the inner processes inherit it
		err = errors.Join(err, unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}), unix.Listen(socket, 64))
		if err := errors.Join(err, os.Setenv(listenerVar, strconv.Itoa(socket))); err != nil {
			log.Fatal("listen on the loopback: ", err)
		}
	}
	Main(func() int {
		everything := func(_, _ string) (bool, error) { return true, nil }
		testing.Main(everything, []testing.InternalTest{{Name: "cluster", F: keepCluster}}, nil, nil) // it exits
		return 0
	})
}

func keepCluster(t *testing.T) {
	interrupted, _ := signal.NotifyContext(t.Context(), unix.SIGINT, unix.SIGTERM, unix.SIGHUP) // a second one must not end the clean-up
	fd, _ := strconv.Atoi(os.Getenv(listenerVar))
	socket := os.NewFile(uintptr(fd), "listener")
	listener, err := net.FileListener(socket)
	Must(t, errors.Join(err, socket.Close()))
	c := newCluster(t)
	c.passToAPIServer(listener)
	isShared := os.Getenv("SHARED") != ""
	for name, subnet := range map[string]string{"n1": "10.88.1.0/29", "n2": "10.88.2.0/24", "n3": "10.88.3.0/24"} {
		if n := c.addNodeForSharing(name, subnet, os.Getenv(clusterVar)); isShared {
			n.write(secondFile, secondNetwork)
		}
	}
	install := ""
	if isShared {
		install = ` --set mode=collect,sharedRanges.enabled=true
  kubectl ipam wait
  kubectl apply -f - <<<'` + storageRange + `'   # every pod gets an eth1 from it`
	}
	c.await("test $(kubectl get nodes | grep -cw Ready) = 3")
	c.sh("kubectl config view --flatten >$NODE/outside; kubectl --kubeconfig $NODE/outside config set-cluster e2e " +
		"--tls-server-name kubernetes --server https://" + listener.Addr().String())
	fmt.Printf(`Three nodes are up, with stock host-local. n1 has five addresses. In another shell, as root:

  export KUBECONFIG=%s/outside PATH=%[2]s/bin:%[2]s/.tools/kube/bin:$PATH
  helm install ipam deploy/chart -n kube-system%[4]s
  kubectl create deployment web --image %[3]s --replicas 20

Interrupt this command to remove it all.
`, c.dir, Root(), image, install)
	<-interrupted.Done()
}
