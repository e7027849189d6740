//go:build e2e

// Package e2e runs bin/ipam-controller against a real kube-apiserver and etcd, under
// the shipped RBAC, in private namespaces with no route out.
package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const kubeBin = "../../.tools/kube/bin/"

func TestMain(m *testing.M) {
	if os.Getpid() == 1 {
		log.SetLogger(logr.Discard()) // envtest complains without one
		os.Exit(m.Run())
	}
	cmd := exec.Command("unshare", append([]string{"--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", `ip link set lo up && exec "$@"`, "sh"}, os.Args...)...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = os.Stdout, os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// await retries until got returns text that holds want.
func await(t testing.TB, want string, got func() string) {
	t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		if text := got(); strings.Contains(text, want) {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("want %q in %s", want, text)
		}
	}
}

type cluster struct {
	t     testing.TB
	env   *envtest.Environment
	admin *kubernetes.Clientset
	// account is the manifest's service account.
	account *envtest.AuthenticatedUser
}

func newCluster(t testing.TB) *cluster {
	t.Helper()
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	c := &cluster{t: t, env: &envtest.Environment{BinaryAssetsDirectory: kubeBin, UseExistingCluster: new(false), ControlPlaneStartTimeout: 2 * time.Minute}}
	c.env.ControlPlane.GetAPIServer().Configure().Set("advertise-address", "127.0.0.1").Set("endpoint-reconciler-type", "none")
	config, err := c.env.Start()
	must(t, err)
	t.Cleanup(func() { must(t, c.env.Stop()) })
	c.admin = kubernetes.NewForConfigOrDie(config)
	c.kubectl("apply", "--validate=strict", "-f", "../../deploy/ipam-controller.yaml")
	c.account, err = c.env.AddUser(envtest.User{Name: "system:serviceaccount:kube-system:ipam-controller"}, nil)
	must(t, err)
	return c
}

func (c *cluster) file(content []byte) string {
	path := c.t.TempDir() + "/file"
	must(c.t, os.WriteFile(path, content, 0o600))
	return path
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	out, err := exec.Command(kubeBin+"kubectl", append([]string{"--kubeconfig", c.file(c.env.KubeConfig), "--cache-dir", c.t.TempDir()}, args...)...).CombinedOutput()
	if err != nil {
		c.t.Fatal(args, err, string(out))
	}
	return string(out)
}

// run is a subtest that starts with no Nodes, Events or Lease.
func (c *cluster) run(t *testing.T, name string, test func(*cluster)) {
	t.Run(name, func(t *testing.T) {
		sub := *c
		sub.t = t
		everything := metav1.ListOptions{}
		must(t, errors.Join(
			c.admin.CoreV1().Nodes().DeleteCollection(t.Context(), metav1.DeleteOptions{}, everything),
			c.admin.CoreV1().Events("default").DeleteCollection(t.Context(), metav1.DeleteOptions{}, everything),
			c.admin.CoordinationV1().Leases("kube-system").DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{FieldSelector: "metadata.name=ipam-controller"}),
		))
		test(&sub)
	})
}

func (c *cluster) create(name string, spec corev1.NodeSpec) {
	c.t.Helper()
	_, err := c.admin.CoreV1().Nodes().Create(c.t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}, metav1.CreateOptions{})
	must(c.t, err)
}

func (c *cluster) add(name string, cidrs ...string) {
	c.t.Helper()
	c.create(name, corev1.NodeSpec{PodCIDRs: cidrs})
}

func (c *cluster) remove(name string) {
	c.t.Helper()
	must(c.t, c.admin.CoreV1().Nodes().Delete(c.t.Context(), name, metav1.DeleteOptions{}))
}

func (c *cluster) patch(name, patch string) {
	c.t.Helper()
	c.kubectl("patch", "node", name, "--type=merge", "-p", patch)
}

// cidrs describes every Node, and fails if two overlap. Those named preset* have
// their CIDRs from the test, and may overlap each other.
func (c *cluster) cidrs() string {
	c.t.Helper()
	list, err := c.admin.CoreV1().Nodes().List(c.t.Context(), metav1.ListOptions{})
	must(c.t, err)
	type claim struct {
		cidr netip.Prefix
		node string
	}
	var claims []claim
	text, without := "", 0
	for _, n := range list.Items {
		text += fmt.Sprint(n.Name, n.Spec.PodCIDRs, " ")
		if len(n.Spec.PodCIDRs) == 0 {
			without++
		}
		for _, cidr := range n.Spec.PodCIDRs {
			mine := claim{netip.MustParsePrefix(cidr), n.Name}
			if i := slices.IndexFunc(claims, func(other claim) bool {
				return other.cidr.Overlaps(mine.cidr) && (!strings.HasPrefix(other.node, "preset") || !strings.HasPrefix(mine.node, "preset"))
			}); i >= 0 {
				c.t.Fatal(claims[i].node, " and ", mine.node, " overlap in ", cidr)
			}
			claims = append(claims, mine)
		}
	}
	return fmt.Sprintf("%s(%d with, %d without)", text, len(list.Items)-without, without)
}

// events lists lines of "node reason: text".
func (c *cluster) events() (text string) {
	c.t.Helper()
	list, err := c.admin.CoreV1().Events("default").List(c.t.Context(), metav1.ListOptions{})
	must(c.t, err)
	for _, e := range list.Items {
		text += fmt.Sprintf("%s %s: %s\n", e.InvolvedObject.Name, e.Reason, e.Message)
	}
	return text
}

func (c *cluster) await(want string, got func() string) { c.t.Helper(); await(c.t, want, got) }
