//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	benchNodes = 5000
	benchPools = "10.0.0.0/11,fd00::/48"
)

// assignAll makes the Nodes in a new cluster, starts a controller, and measures until
// each has its CIDRs.
func assignAll(b *testing.B, start func(*cluster) *process) (seconds, peakMiB float64) {
	c := newCluster(b)
	api := c.admin.CoreV1().Nodes()
	var status corev1.NodeStatus
	for i := range 50 { // as many as a kubelet reports
		name := fmt.Sprint("example.com/team/image-", i)
		status.Images = append(status.Images, corev1.ContainerImage{Names: []string{name + "@sha256:" + strings.Repeat("0", 64), name + ":v1"}})
	}
	var creates errgroup.Group
	creates.SetLimit(16)
	for i := range benchNodes {
		creates.Go(func() error {
			_, err := api.Create(b.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("n", i)}, Status: status}, metav1.CreateOptions{})
			return err
		})
	}
	must(b, creates.Wait())
	now, err := api.List(b.Context(), metav1.ListOptions{Limit: 1})
	must(b, err)
	changes, err := api.Watch(b.Context(), metav1.ListOptions{ResourceVersion: now.ResourceVersion})
	must(b, err)
	defer changes.Stop()

	began, owners := time.Now(), map[string]string{}
	p := start(c)
	for len(owners) < 2*benchNodes {
		change := <-changes.ResultChan()
		if change.Type != watch.Modified {
			b.Fatal("the watch gave ", change)
		}
		node := change.Object.(*corev1.Node)
		for _, cidr := range node.Spec.PodCIDRs {
			if other := owners[cidr]; other != "" && other != node.Name {
				b.Fatal(other, " and ", node.Name, " have ", cidr)
			}
			owners[cidr] = node.Name
		}
	}
	seconds = time.Since(began).Seconds()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid))
	must(b, err)
	_, peak, _ := strings.Cut(string(text), "VmHWM:")
	_, err = fmt.Sscan(peak, &peakMiB)
	must(b, err)
	return seconds, peakMiB / 1024
}

func BenchmarkAssign(b *testing.B) {
	// The first is kube-controller-manager's default, and the second ours.
	for _, limit := range [][2]int{{20, 30}, {50, 100}, {200, 300}} {
		b.Run(fmt.Sprint("qps=", limit[0]), func(b *testing.B) {
			flags := fmt.Sprintf("--kube-api-qps=%d --kube-api-burst=%d", limit[0], limit[1])
			var theirs, ours, peak float64
			b.Run("kube-controller-manager", func(b *testing.B) {
				theirs, peak = assignAll(b, func(c *cluster) *process {
					return c.launch(kubeBin+"kube-controller-manager", append(strings.Fields(flags), "--kubeconfig", c.file(c.env.KubeConfig),
						"--secure-port=0", "--controllers=node-ipam-controller", "--allocate-node-cidrs", "--cluster-cidr="+benchPools)...)
				})
				b.ReportMetric(theirs, "s")
				b.ReportMetric(peak, "MiB")
				b.ReportMetric(0, "ns/op")
			})
			b.Run("ipam-controller", func(b *testing.B) {
				ours, peak = assignAll(b, func(c *cluster) *process { return c.start(flags + " --cluster-cidrs=" + benchPools) })
				b.ReportMetric(ours, "s")
				b.ReportMetric(peak, "MiB")
				b.ReportMetric(ours/theirs, "ratio")
				b.ReportMetric(0, "ns/op")
				if ours > theirs || peak >= 150 {
					b.Errorf("missed: %.1f s against %.1f s, in %.0f MiB; the targets are no slower, and under 150 MiB", ours, theirs, peak)
				}
			})
		})
	}
}
