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
	"k8s.io/apimachinery/pkg/api/resource"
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
			node := &corev1.Node{Status: status}
			node.Name, node.Labels = fmt.Sprint("n", i), map[string]string{"pool": fmt.Sprint(i % 100)}
			node.Status.Capacity = corev1.ResourceList{corev1.ResourcePods: resource.MustParse([]string{"30", "110", "250"}[i%3])}
			_, err := api.Create(b.Context(), node, metav1.CreateOptions{})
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
	return time.Since(began).Seconds(), p.peakMiB(b)
}

func (p *process) peakMiB(b *testing.B) (peak float64) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid))
	must(b, err)
	_, rest, _ := strings.Cut(string(text), "VmHWM:")
	_, err = fmt.Sscan(rest, &peak)
	must(b, err)
	return peak / 1024
}

// BenchmarkAssign runs the three in turn, twice, at a rate that the API server can only just serve.
func BenchmarkAssign(b *testing.B) {
	const flags, rounds = "--kube-api-qps=200 --kube-api-burst=300", 2
	pools := "pools:\n"
	for i := range 100 {
		pools += fmt.Sprintf(`- {name: p%[1]d, nodeSelector: {pool: "%[1]d"}, cidrs: [10.%[1]d.0.0/16, "fd00:%[1]d::/48"], maskSizes: [auto, 64]}`+"\n", i)
	}
	names := []string{"kube-controller-manager", "one-pool", "100-pools"}
	starts := []func(*cluster) *process{
		func(c *cluster) *process {
			return c.launch(kubeBin+"kube-controller-manager", append(strings.Fields(flags), "--kubeconfig", c.file(c.env.KubeConfig),
				"--secure-port=0", "--controllers=node-ipam-controller", "--allocate-node-cidrs", "--cluster-cidr="+benchPools)...)
		},
		func(c *cluster) *process { return c.start(flags + " --cluster-cidrs=" + benchPools) },
		func(c *cluster) *process { return c.start(flags + " --pools=" + c.file([]byte(pools))) },
	}
	var total [3]float64
	for turn := range rounds * len(starts) {
		i := turn % len(starts)
		b.Run(names[i], func(b *testing.B) {
			seconds, peak := assignAll(b, starts[i])
			total[i] += seconds
			b.ReportMetric(seconds, "s")
			b.ReportMetric(peak, "MiB")
			if b.ReportMetric(0, "ns/op"); i > 0 && peak >= 150 {
				b.Error("missed: the target is under 150 MiB")
			}
		})
	}
	fmt.Printf("one pool takes %.2f times as long as theirs, and 100 pools %.2f times as long as one\n", total[1]/total[0], total[2]/total[1])
	if total[1] > total[0] || total[2] > 1.1*total[1] {
		b.Error("missed: the targets are 1 and 1.1")
	}
}
