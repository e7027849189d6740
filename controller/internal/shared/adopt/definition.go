package adopt

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file reads and edits a NetworkAttachmentDefinition.

// beforeKey is the annotation that keeps the ipam object which an adoption has replaced.
const beforeKey = "ipam-local.dev/ipam-before"

var definitionKind = resource.Kind{APIVersion: "k8s.cni.cncf.io/v1", Name: "NetworkAttachmentDefinition", Plural: "network-attachment-definitions"}

// definition is Multus's object.
type definition struct {
	definitionMeta `json:"metadata"`
	Spec           struct {
		Config string `json:"config"`
	} `json:"spec"`
}

type definitionMeta struct {
	resource.Meta
	Labels      map[string]string       `json:"labels,omitempty"`
	Annotations map[string]string       `json:"annotations,omitempty"`
	Owners      []metav1.OwnerReference `json:"ownerReferences,omitempty"`
	Managers    []manager               `json:"managedFields,omitempty"`
}

type manager struct {
	Name string `json:"manager"`
}

func (d *definition) fullName() string { return d.Namespace + "/" + d.Name }

// keeper names what would put the config back after an edit, or returns "".
func (d *definition) keeper() string {
	switch {
	case len(d.Owners) > 0:
		return "its owner, the " + d.Owners[0].Kind + " " + d.Owners[0].Name
	case d.Annotations["sriovnetwork.openshift.io/owner-ref"] != "":
		return "the SR-IOV operator"
	case d.Annotations["argocd.argoproj.io/tracking-id"] != "" || d.Labels["argocd.argoproj.io/instance"] != "":
		return "Argo CD"
	case d.Labels["kustomize.toolkit.fluxcd.io/name"] != "" || d.Labels["helm.toolkit.fluxcd.io/name"] != "":
		return "Flux"
	}
	for _, m := range d.Managers {
		if strings.Contains(m.Name, "operator") || strings.HasPrefix(m.Name, "argocd") {
			return m.Name
		}
	}
	return ""
}

// soleUsage returns the one plugin of a config that has an IPAM.
func soleUsage(name ident.Network, config []byte) (netconf.Usage, error) {
	if len(bytes.TrimSpace(config)) == 0 {
		return netconf.Usage{}, errors.New("it has no spec.config, so Multus reads a file on each node; edit that")
	}
	var syntax json.RawMessage
	if err := json.Unmarshal(config, &syntax); err != nil {
		return netconf.Usage{}, fmt.Errorf("its spec.config is not JSON: %w", err)
	}
	all, err := netconf.UsesAs(name, config)
	if err != nil {
		return netconf.Usage{}, err
	}
	for _, other := range netconf.Others(config) {
		other.Network = cmp.Or(other.Network, name)
		all = append(all, other)
	}
	all = slices.DeleteFunc(all, func(use netconf.Usage) bool { return !use.Named })
	switch len(all) {
	case 0:
		return netconf.Usage{}, errors.New("its config has no IPAM, and so no range")
	case 1:
		return all[0], nil
	}
	return netconf.Usage{}, fmt.Errorf("its config has %d networks with an IPAM each; give each a definition of its own", len(all))
}

// network is a definition whose config has been read.
type network struct {
	*definition
	// now is its plugin as it stands. before is the same as it was before any adoption, which may be unknown.
	now, before netconf.Usage
}

func readNetwork(d *definition) (n network, err error) {
	n.definition = d
	if n.now, err = soleUsage(ident.Network(d.Name), []byte(d.Spec.Config)); err != nil {
		return n, err
	}
	n.before = n.now
	if earlier := d.Annotations[beforeKey]; earlier != "" && n.isAdopted() {
		if n.before, err = soleUsage(ident.Network(d.Name), n.configWith([]byte(earlier))); err != nil {
			return n, fmt.Errorf("with the annotation %s in place, %w", beforeKey, err)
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
func (n network) edited(ipam []byte, earlier string) *definition {
	d := &definition{definitionMeta: definitionMeta{Meta: n.Meta, Labels: n.Labels, Annotations: map[string]string{}}}
	d.Spec.Config = string(n.configWith(ipam))
	maps.Copy(d.Annotations, n.Annotations)
	delete(d.Annotations, beforeKey)
	if earlier != "" {
		d.Annotations[beforeKey] = earlier
	}
	return d
}
