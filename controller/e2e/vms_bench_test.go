//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

func (s *sharing) addVM(name string) error {
	_, err := s.api.VMs.In("default").Create(s.b.Context(), &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name}})
	return err
}

func (s *sharing) addVMI(name, node string) (*foreign.VMI, error) {
	vmi := &foreign.VMI{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: foreign.VMIStatus{NodeName: node}}
	return s.api.VMIs.In("default").Create(s.b.Context(), vmi)
}

// addLauncher makes a VMI's pod. migration is nil unless the pod is that's target.
func (s *sharing) addLauncher(vmi *foreign.VMI, node string, migration *foreign.Migration) (name string, _ error) {
	owner := metav1.OwnerReference{APIVersion: "kubevirt.io/v1", Kind: "VirtualMachineInstance", Name: vmi.Name, UID: vmi.UID, Controller: new(true)}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "virt-launcher-" + vmi.Name + "-" + node, OwnerReferences: []metav1.OwnerReference{owner}},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "compute", Image: "launcher"}}},
	}
	if migration != nil {
		pod.Labels = map[string]string{foreign.MigrationUIDLabel: string(migration.UID)}
		pod.Annotations = map[string]string{foreign.MigrationNameAnnotation: migration.Name}
	}
	_, err := s.admin.CoreV1().Pods("default").Create(s.b.Context(), pod, metav1.CreateOptions{})
	return pod.Name, err
}

func BenchmarkSharedVMs(b *testing.B) {
	s := newSharing(b)
	s.makeRange("vms", unprobed("10.1.0.0/16"))
	monitor := s.startMonitor()
	source, target := s.newAskingHost("source"), s.newAskingHost("target")
	s.awaitReady("vms")

	var vmi *foreign.VMI
	launch := func(h *host, migration *foreign.Migration) time.Duration {
		pod, err := s.addLauncher(vmi, h.name, migration)
		must(b, err)
		time.Sleep(breather)
		return h.run("ADD", newSandbox("vms", pod))
	}
	start := func() time.Duration {
		var err error
		vmi, err = s.addVMI(fmt.Sprint("timed-", sandboxes), source.name)
		must(b, errors.Join(err, s.addVM(vmi.Name)))
		return launch(source, nil)
	}
	migrate := func() time.Duration {
		migration := &foreign.Migration{ObjectMeta: metav1.ObjectMeta{Name: vmi.Name}, Spec: foreign.MigrationSpec{VMIName: vmi.Name}}
		migration, err := s.api.Migrations.In("default").Create(b.Context(), migration)
		must(b, err)
		return launch(target, migration)
	}
	const rounds = 61
	ms := inTurn(rounds, breather, source.adding(1, "vms"), start, migrate)
	s.awaitStatus("vms", func(r v1alpha1.RangeStatus) bool { return r.Used == 2*rounds && r.VMs == rounds })
	s.compare("a virtual machine's ADD, against any that must ask", ms[1], ms[0], 2)
	s.compare("a target's", ms[2], ms[0], 2)

	before := monitor.peakMiB(b)
	monitor.end(syscall.SIGTERM)
	const count = 5000
	s.addVMs(count)
	monitor = s.startMonitor()
	s.awaitStatus("vms", func(r v1alpha1.RangeStatus) bool { return r.StoppedVMs == count/2 && r.VMs == count+rounds })
	time.Sleep(10 * time.Second)
	s.idle(monitor)
	s.limit("the MiB that 5,000 virtual machines add to the monitor's peak", monitor.peakMiB(b)-before, 50)
	b.ReportMetric(0, "ns/op")
}

// addVMs makes so many, each with an address. Every other one runs, on a simulated node.
func (s *sharing) addVMs(count int) {
	const onEach = 100
	nodes, ctx := s.addSimulated(count/onEach, "vms"), s.b.Context()
	s.inParallel(count, func(i int) error {
		n, name := nodes[i/onEach], fmt.Sprint("vm-", i)
		key := v1alpha1.KeyOf("vms", netip.AddrFrom4([4]byte{10, 1, byte(128 + i>>8), byte(i)}))
		owner := lease.Owner{Kind: lease.VM, Namespace: "default", Name: name, Interface: "net1"}
		sticky := &v1alpha1.IPAMStickyAddress{ObjectMeta: metav1.ObjectMeta{Name: key.ObjectName()}, Spec: v1alpha1.StickySpec{Key: key, Owner: owner}}
		_, err := s.api.Sticky.Create(ctx, sticky)
		if err := errors.Join(err, s.addVM(name)); err != nil || i%2 == 1 {
			return err
		}
		vmi, err := s.addVMI(name, n.Name)
		if err != nil {
			return err
		}
		pod, podErr := s.addLauncher(vmi, n.Name, nil)
		l := n.Hold(key.Addr(), lease.Pod{Namespace: "default", Name: pod, Interface: "net1"}, owner, vmi.UID)
		l.Status.UsedBy = "VM " + owner.FullName()
		_, err = s.api.Leases.Create(ctx, l)
		return errors.Join(podErr, err)
	})
	s.startLeasers(nodes, count/2)
}
