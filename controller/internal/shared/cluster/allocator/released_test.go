package allocator

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// loadReleased makes the objects that release 1.1 has written on three nodes. Our types must know their every field.
func (r *rig) loadReleased() {
	var saved struct{ Items []json.RawMessage }
	text, err := os.ReadFile("../../../../../testdata/objects-v1.json")
	r.must(err)
	r.must(json.Unmarshal(text, &saved))
	for _, item := range saved.Items {
		var head metav1.TypeMeta
		r.must(json.Unmarshal(item, &head))
		kind := map[string]struct {
			plural string
			typed  runtime.Object
		}{
			"IPAMRange": {"ipamranges", new(v1alpha1.IPAMRange)}, "IPAMLease": {"ipamleases", new(v1alpha1.IPAMLease)},
			"IPAMRequest": {"ipamrequests", new(v1alpha1.IPAMRequest)}, "IPAMNode": {"ipamnodes", new(v1alpha1.IPAMNode)},
			"IPAMStickyAddress": {"ipamstickyaddresses", new(v1alpha1.IPAMStickyAddress)}, "IPPool": {"ippools", new(foreign.IPPool)},
		}[head.Kind]
		strict := json.NewDecoder(bytes.NewReader(item))
		strict.DisallowUnknownFields()
		r.must(strict.Decode(kind.typed))
		r.must(r.api.Ranges.Client.Post().AbsPath("/apis", head.APIVersion, kind.plural).Body([]byte(item)).Do(r.ctx).Error())
	}
}

func (r *rig) describeLeases() (text string) {
	all, err := r.api.Leases.List(r.ctx)
	r.must(err)
	for _, l := range all {
		text += fmt.Sprintln(l.Name, l.UID, l.Spec.Node, l.Spec.Boot, l.Spec.Request, l.Spec.Owner, len(l.Spec.Adopted))
	}
	return text
}

func TestReleasedObjectsAreServed(t *testing.T) {
	r := newRig(t)
	r.loadReleased()
	pod := &foreign.Pod{Spec: foreign.PodSpec{NodeName: "n1"}}
	adopted, err := r.api.Leases.Get(r.ctx, "storage.10.1.0.5")
	r.must(err)
	pod.Namespace, pod.Name, pod.UID = "default", adopted.Spec.Adopted[0].Name, types.UID(adopted.Spec.Adopted[0].UID)
	pod.Annotations = map[string]string{foreign.NetworkStatusAnnotation: `[{"name":"storage","interface":"net1","ips":["10.1.0.5"]}]`}
	_, err = r.api.Pods.Create(r.ctx, pod)
	r.must(err)
	before := r.describeLeases()

	r.addAllocator(leadsAlways, nil)
	n, _ := r.addNode("storage", "new", nil)
	if got := r.startPod(n, time.Minute).Addr().String(); got != "10.1.0.10" {
		t.Errorf("a new pod has got %s, want the first address with no lease", got)
	}
	r.await("the old leases' labels", func() bool {
		labelled, err := r.api.Leases.Labelled(v1alpha1.AddressLabel).List(r.ctx)
		return err == nil && len(labelled) == r.leaseCount()
	})
	after := r.describeLeases()
	for line := range strings.Lines(before) {
		if !strings.Contains(after, line) {
			t.Errorf("this lease has changed or gone: %s", line)
		}
	}
	if s, err := r.api.Sticky.Get(r.ctx, "storage.10.1.0.4"); err != nil || s.Spec.Owner.FullName() != "default/db-0" {
		t.Errorf("got %v (%v) for a running pod's sticky address, want it kept for default/db-0", s, err)
	}
}
