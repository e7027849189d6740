package adopt

import (
	"bytes"
	"fmt"
	"maps"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/definitions"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file reads and edits a NetworkAttachmentDefinition.

// keeperOf names what would put the config back after an edit, or returns "".
func keeperOf(d *foreign.Definition) string {
	switch {
	case len(d.OwnerReferences) > 0:
		return "its owner, the " + d.OwnerReferences[0].Kind + " " + d.OwnerReferences[0].Name
	case d.Annotations["sriovnetwork.openshift.io/owner-ref"] != "":
		return "the SR-IOV operator"
	case d.Annotations["argocd.argoproj.io/tracking-id"] != "" || d.Labels["argocd.argoproj.io/instance"] != "":
		return "Argo CD"
	case d.Labels["kustomize.toolkit.fluxcd.io/name"] != "" || d.Labels["helm.toolkit.fluxcd.io/name"] != "":
		return "Flux"
	}
	for _, m := range d.ManagedFields {
		if strings.Contains(m.Manager, "operator") || strings.HasPrefix(m.Manager, "argocd") {
			return m.Manager
		}
	}
	return ""
}

// network is a definition whose config has been read.
type network struct {
	*foreign.Definition
	// now is its plugin as it stands. before is the same as it was before any adoption, which may be unknown.
	now, before netconf.Usage
}

func readNetwork(d *foreign.Definition) (n network, err error) {
	n.Definition = d
	if n.now, err = definitions.SoleUsage(ident.Network(d.Name), []byte(d.Spec.Config)); err != nil {
		return n, err
	}
	n.before = n.now
	if earlier := d.Annotations[v1alpha1.BeforeAnnotation]; earlier != "" && n.isAdopted() {
		if n.before, err = definitions.SoleUsage(ident.Network(d.Name), n.configWith([]byte(earlier))); err != nil {
			return n, fmt.Errorf("with the annotation %s in place, %w", v1alpha1.BeforeAnnotation, err)
		}
	}
	return n, nil
}

func (n network) isAdopted() bool { return n.now.SharedRange() != "" }

func (n network) usedWhereabouts() bool { return n.before.IPAMType() == whereabouts.Type }

// configWith replaces the ipam object, and leaves every other byte as it is.
func (n network) configWith(ipam []byte) []byte {
	return bytes.Replace([]byte(n.Spec.Config), n.now.IPAM(), ipam, 1)
}

// edited returns the definition as it should be written. earlier is "" for one that is being put back.
func (n network) edited(ipam []byte, earlier string) *foreign.Definition {
	d := n.DeepCopy()
	d.Annotations = map[string]string{}
	d.Spec.Config = string(n.configWith(ipam))
	maps.Copy(d.Annotations, n.Annotations)
	delete(d.Annotations, v1alpha1.BeforeAnnotation)
	if earlier != "" {
		d.Annotations[v1alpha1.BeforeAnnotation] = earlier
	}
	return d
}
