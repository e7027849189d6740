package adopt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// awaitNodes returns once the monitor makes leases from the range, and every live node can ask for them.
func (a Adoption) awaitNodes(ctx context.Context, p *plan) error {
	return a.await(func() (string, error) { return a.whatIsLacking(ctx, p) })
}

// await returns once nothing is lacking, and tells the admin what is if that takes a while.
func (a Adoption) await(whatIsLacking func() (string, error)) error {
	said := ""
	for start := time.Now(); ; time.Sleep(min(200*time.Millisecond+time.Since(start)/4, 2*time.Second)) {
		lacking, err := whatIsLacking()
		if err != nil || lacking == "" {
			return err
		}
		if time.Since(start) > a.Patience {
			return errors.New(lacking)
		}
		if lacking != said && time.Since(start) > 2*time.Second {
			a.Say("waiting: " + lacking)
			said = lacking
		}
	}
}

func (a Adoption) whatIsLacking(ctx context.Context, p *plan) (string, error) {
	f, api, name := a.Fleet, a.api(), p.name()
	r, err := api.Ranges.Get(ctx, string(name))
	if err != nil {
		return "", err
	}
	if pulse := installed.PulseOf(ctx, f.API, f.Namespace); !pulse.IsRunning {
		return pulse.Text, nil
	}
	if r.Status.ObservedGeneration != r.Generation || !r.Status.Ready {
		return cmp.Or(r.Status.Message, "the monitor has yet to read the IPAMRange "+r.Name), nil
	}
	nodes, nodesErr := installed.Nodes(ctx, f.API, installed.Narrowed(f.Selector))
	agents, agentsErr := installed.Agents(ctx, f.API, f.Namespace)
	requests, requestsErr := api.Requests.List(ctx)
	if err := cmp.Or(nodesErr, agentsErr, requestsErr); err != nil {
		return "", err
	}
	knowsRange := map[string]bool{}
	for _, request := range requests {
		knowsRange[request.Name] = slices.Contains(request.Spec.Ranges, name)
	}
	var pending []string
	parsed := ranges.Parse(r)
	for _, n := range nodes {
		isDead := installed.ConditionOf(n, corev1.NodeReady).Status == corev1.ConditionUnknown
		share, _ := parsed.ShareOf(n.Name, foreign.NodeFacts{UID: n.UID, Labels: n.Labels})
		isChosen := share != nil && (len(f.Nodes) == 0 || slices.Contains(f.Nodes, n.Name))
		if isChosen && !isDead && (!knowsRange[n.Name] || !slices.ContainsFunc(agents[n.Name], isReady)) {
			pending = append(pending, n.Name)
		}
		for _, pod := range agents[n.Name] {
			if dir := p.dataDirHiddenFrom(pod); dir != "" && isChosen && !isDead {
				return fmt.Sprintf("ipam-leaser cannot see the data directory %s; add it to the chart's sharedRanges.dataDirs", dir), nil
			}
		}
	}
	if len(pending) > 0 {
		return fmt.Sprintf("%s cannot serve the range yet; --selector leaves out nodes that run none of its pods", table.SomeOf(pending)), nil
	}
	return "", nil
}

// isReady reports whether the agent has installed the plugin, and the leaser beside it runs.
func isReady(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions,
		func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue })
}

// dataDirHiddenFrom returns "" if the leaser in an agent's pod mounts that of every definition.
func (p *plan) dataDirHiddenFrom(pod *corev1.Pod) string {
	at := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == installed.LeaserContainer })
	for _, m := range p.members {
		shows := func(mount corev1.VolumeMount) bool {
			return strings.HasPrefix(m.before.DataDir+"/", path.Clean(mount.MountPath)+"/")
		}
		if at >= 0 && !slices.ContainsFunc(pod.Spec.Containers[at].VolumeMounts, shows) {
			return m.before.DataDir
		}
	}
	return ""
}
