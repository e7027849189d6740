package netconf

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/netip"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// ArgsError is a CNI_ARGS that cannot be used.
type ArgsError struct{ error }

// request is an address that the caller asks for, with or without a mask.
type request netip.Addr

func (r *request) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		return nil
	}
	a, ok := parseAddr(string(text))
	if strings.Contains(string(text), "/") {
		p, err := netip.ParsePrefix(string(text))
		a, ok = p.Addr().Unmap(), err == nil
	}
	if !ok {
		return errors.New("invalid IP address " + clip(string(text)))
	}
	*r = request(a)
	return nil
}

// requests is the value of IP= in CNI_ARGS. Multus joins a pod's several addresses with commas.
type requests []netip.Addr

func (r *requests) UnmarshalText(text []byte) error {
	*r = nil
	for item := range bytes.SplitSeq(text, []byte(",")) {
		var one request
		if err := one.UnmarshalText(bytes.TrimSpace(item)); err != nil {
			return err
		}
		if netip.Addr(one).IsValid() {
			*r = append(*r, netip.Addr(one))
		}
	}
	return nil
}

// RequestedInArgs checks CNI_ARGS as host-local does, and returns the addresses of its IP=.
func RequestedInArgs(cniArgs string) ([]netip.Addr, error) {
	// LoadArgs finds fields by the name of the argument.
	var known struct {
		types.CommonArgs
		IP                                                                       requests
		K8S_POD_NAMESPACE, K8S_POD_NAME, K8S_POD_UID, K8S_POD_INFRA_CONTAINER_ID types.UnmarshallableString
	}
	if err := types.LoadArgs(cniArgs, &known); err != nil {
		return nil, &ArgsError{err}
	}
	return known.IP, nil
}

// PodInArgs picks the pod out of CNI_ARGS and ignores all else.
func PodInArgs(cniArgs string) ident.Pod {
	var pairs [][2]string
	for pair := range strings.SplitSeq(cniArgs, ";") {
		key, value, _ := strings.Cut(pair, "=")
		pairs = append(pairs, [2]string{key, value})
	}
	return PodInPairs(pairs)
}

// PodInPairs is [PodInArgs] for the keys and values that libcni has cached.
func PodInPairs(pairs [][2]string) ident.Pod {
	var pod ident.Pod
	for _, pair := range pairs {
		switch key, value := pair[0], pair[1]; key {
		case "K8S_POD_NAMESPACE":
			pod.Namespace = value
		case "K8S_POD_NAME":
			pod.Name = value
		case "K8S_POD_UID":
			pod.UID = ident.PodUID(value)
		}
	}
	return ident.WithoutFalseNamespace(pod)
}

// requested gathers args.cni.ips and runtimeConfig.ips.
func requested(top pluginKeys, runtimeConfig callKeys) ([]netip.Addr, error) {
	args, err := asObject[callKeys]("args", top.Args.value)
	if err != nil {
		return nil, err
	}
	cni, err := asObject[callKeys]("args.cni", args.CNI.value)
	if err != nil {
		return nil, err
	}
	first, err := readRequests("args.cni.ips", cni.IPs.value)
	if err != nil {
		return nil, err
	}
	second, err := readRequests("runtimeConfig.ips", runtimeConfig.IPs.value)
	return append(first, second...), err
}

func readRequests(key string, raw value) ([]netip.Addr, error) {
	list, err := asList(key, raw, MaxRanges)
	if err != nil {
		return nil, err
	}
	addrs := make([]netip.Addr, len(list))
	for i, item := range list {
		text, err := asString(key, item)
		if err != nil {
			return nil, err
		}
		if text == "" {
			return nil, refuse(key, "cannot understand ip: IP <nil> not v4 nor v6", key+" has an empty entry")
		}
		if err := (*request)(&addrs[i]).UnmarshalText([]byte(text)); err != nil {
			return nil, unparsable(key, err.Error(), `an address such as "10.0.0.5"`)
		}
	}
	return addrs, nil
}

// gcKeys are the two names that the spec has had for one list. libcni sends both.
type gcKeys struct {
	Valid       value `json:"cni.dev/valid-attachments"`
	Attachments value `json:"cni.dev/attachments"`
}

// ValidAttachments reads the attachments that a GC call wants kept.
func ValidAttachments(data []byte) ([]ident.Owner, error) {
	top, err := asObject[gcKeys]("network config", data)
	if err != nil {
		return nil, err
	}
	var owners []ident.Owner
	for key, raw := range map[string]value{"cni.dev/valid-attachments": top.Valid, "cni.dev/attachments": top.Attachments} {
		if raw == nil {
			continue
		}
		var list []types.GCAttachment
		bad := invalid(key, raw, "want a list of objects with containerID and ifname")
		if json.Unmarshal(raw, &list) != nil {
			return nil, bad
		}
		for _, a := range list {
			if a.ContainerID == "" {
				return nil, bad // a misspelt field must not read as "keep nothing"
			}
			owners = append(owners, ident.Owner{ID: ident.ContainerID(a.ContainerID), IfName: ident.IfName(a.IfName)})
		}
	}
	return owners, nil
}
