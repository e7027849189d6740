//go:build e2e

package e2e

import (
	"cmp"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func render(t testing.TB, values string, flags ...string) Outcome {
	t.Helper()
	cmd := exec.Command(cmp.Or(os.Getenv("E2E_HELM"), Root()+"/.tools/kube/bin/helm"), "template", Root()+"/deploy/chart", "-f", "-")
	cmd.Args, cmd.Stdin = append(cmd.Args, flags...), strings.NewReader(values)
	return Run(t, cmd)
}

func TestManifestsAreCurrent(t *testing.T) {
	m := newMachine(t)
	m.sh(`cd "$TESTBED_ROOT"; scripts/manifests.sh $NODE; for f in $NODE/*.yaml; do diff $f deploy/ >&2; done; helm lint deploy/chart
		diff deploy/chart/{values,defaults}.yaml >&2; test $(grep -cxE "(version|appVersion): $(cat VERSION)" deploy/chart/Chart.yaml) = 2`)
	Contains(t, render(t, "{podMonitor: {enabled: true}, alerts: {enabled: true}, dashboard: {enabled: true}}").Stdout,
		"kind: PodMonitor", "kind: PrometheusRule", "alert: IPAMPluginDrift", `"grafana_dashboard":"1"`)
}

func TestBadValuesFailByName(t *testing.T) {
	pool := func(text string) string { return "controller: {enabled: true, pools: [" + text + "]}" }
	for values, name := range map[string]string{
		"mode: replce": "mode", `mode: ""`: "mode", "agent: {intervall: 1m}": "intervall", "agent: {interval: 0s}": "interval",
		"agent: {port: high}": "port", "controller: {enabled: true}": "clusterCIDRs", "canary: {mode: replace}": "canary.nodeSelector",
		"pluginDefaults: {cooldwon: 1s}": "cooldwon", "pluginDefaults: {cooldown: soon}": "cooldown", "pluginDefaults: {exclude: []}": "exclude",
		"pluginDefaults: {networks: {a: {history: 1KiB}}}": "networks.a.history", "pluginDefaults: {reclaim: 'no'}": "reclaim",
		"monitor: {onFull: drain}": "onFull", "agent: {podLabels: {a: 1}}": "podLabels", "image: {digests: {agent: latest}}": "agent",
		"agent: {interval: 1..5m}": "interval", "monitor: {port: 10381}": "monitor.port",
		pool("{name: a}"): "cidrs", pool("{name: a, cidrs: [10.0.0.0/24], maskSizes: [16]}"): "maskSizes[0]",
		pool("{name: a, cidrs: [10.0.0.0/16, 10.1.0.0/16]}"): "one family", pool("{name: a, cidrs: [10.0.0.0/16]}, {name: a, cidrs: [10.1.0.0/16]}"): "pools[1].name",
	} {
		Contains(t, values+": "+render(t, values).String(), "exit 1", name)
	}
}

// A null is what a blank line in a values file gives.
func TestEveryNullTakesItsDefault(t *testing.T) {
	want, section := render(t, "").Stdout, ""
	Contains(t, want, "--mode=observe")
	for _, key := range regexp.MustCompile(`(?m)^( {2})?(\w+):`).FindAllStringSubmatch(readFile(t, Root()+"/deploy/chart/values.yaml"), -1) {
		values := section + ": {" + key[2] + ": }"
		if key[1] == "" {
			section, values = key[2], key[2]+":"
		}
		if got := render(t, values); got.Stdout != want {
			Contains(t, values+": "+got.String(), "exit 1", key[2]+"'")
		}
	}
}

func TestValuesStayText(t *testing.T) {
	Contains(t, render(t, `{agent: {podAnnotations: {note: "a: b\n- {{ c }}"}, podLabels: {app.kubernetes.io/name: other, "on": "true"}},
		image: {tag: "1e3"}, pluginDefaults: {history: 1048576}, mode: replace}`).Stdout,
		`annotations: {"note":"a: b\n- {{ c }}"}`, `labels: {"app.kubernetes.io/name":"ipam-agent","on":"true"}`, `ipam-agent:1e3"`, `{\"history\":1048576}`)
}

func TestTemplateHasNoHook(t *testing.T) {
	for _, values := range []string{"", "monitor: {enabled: false}", "mode: leave"} {
		out := render(t, values).Stdout
		Contains(t, out, "kind: DaemonSet")
		Equal(t, values+" renders a hook", strings.Contains(out, "helm.sh/hook"), false)
	}
	// Flux panics on it.
	Equal(t, "a hook has a log policy", strings.Contains(readFile(t, Root()+"/deploy/chart/templates/hooks.yaml"), "log-policy"), false)
}

func TestCriticalPodsHaveAQuotaOutsideKubeSystem(t *testing.T) {
	for namespace, want := range map[string]bool{"ipam": true, "kube-system": false} {
		Equal(t, "a quota in "+namespace, strings.Contains(render(t, "", "-n", namespace).Stdout, "kind: ResourceQuota"), want)
	}
}

func TestAlertsNameTheNamespace(t *testing.T) {
	Contains(t, render(t, "alerts: {enabled: true}", "-n", "ipam").Stdout, "Run: kubectl ipam -n ipam check --node")
}
