//go:build e2e

package e2e

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// This file is what someone on call does. Each check is either for what is about shared ranges, or for all the rest.

func (c *cluster) addViewer() {
	c.sh(`kubectl create serviceaccount on-call; kubectl create clusterrolebinding on-call --clusterrole ipam-viewer --serviceaccount default:on-call
		cp $KUBECONFIG $NODE/viewer; kubectl --kubeconfig $NODE/viewer config set-credentials e2e --token $(kubectl create token on-call)`)
}

func (c *cluster) asViewer(command string) string {
	return c.sh("KUBECONFIG=$NODE/viewer " + command + " 2>&1 || echo exit $?")
}

// followAlerts runs the first command of each as the viewer. subject is the node or the range that they name.
func (c *cluster) followAlerts(ofSharedRanges bool, subject string) {
	alerts := readFile(c.t, Root()+"/deploy/chart/alerts.yaml")
	advice := regexp.MustCompile(`description: "Run: ([^"\\]+)`).FindAllStringSubmatch(alerts, -1)
	Equal(c.t, "alerts that start with a command", len(advice), strings.Count(alerts, "- alert:"))
	for _, command := range advice {
		if strings.Contains(command[1], "ipamrange") == ofSharedRanges {
			out := c.asViewer(regexp.MustCompile(`\{\{.*?\}\}`).ReplaceAllString(command[1], subject))
			Equal(c.t, command[1]+" gives "+out, strings.Contains(out, subject) && !regexp.MustCompile("takes the right|Error from").MatchString(out), true)
		}
	}
}

// queryPrometheus has one scrape the cluster. Each query of the dashboard, and each metric of the docs, must have a series.
func (c *cluster) queryPrometheus(ofSharedRanges bool, more ...string) {
	c.write(c.dir+"/prometheus.yaml", `{global: {scrape_interval: 1s}, scrape_configs: [{job_name: ipam, static_configs: [{targets:
		["10.77.0.11:10382", "10.77.0.12:10382", "10.77.0.13:10382", "10.77.0.11:10383", "10.77.0.12:10383", "10.77.0.13:10383"]}]}]}`)
	defer c.kill(c.daemon("prometheus", "prometheus --config.file $NODE/prometheus.yaml --storage.tsdb.path $NODE/tsdb --web.listen-address 127.0.0.1:9090"))
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	Must(c.t, json.Unmarshal([]byte(readFile(c.t, Root()+"/deploy/chart/dashboard.json")), &dashboard))
	var queries []string
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			// No node is full, tainted or silent now.
			queries = append(queries, strings.ReplaceAll(strings.TrimSuffix(target.Expr, " == 1"), "$node", ".*"))
		}
	}
	for _, name := range regexp.MustCompile("`(ipam_(?:gc|monitor)_\\w+)`").FindAllStringSubmatch(readFile(c.t, Root()+"/docs/monitoring.md"), -1) {
		queries = append(queries, name[1])
	}
	queries = slices.DeleteFunc(queries, func(query string) bool { return strings.Contains(query, "_shared_") != ofSharedRanges })
	Equal(c.t, "there are queries", len(queries) > 5, true)
	for _, query := range append(queries, more...) {
		c.await("promtool query instant http://127.0.0.1:9090 '" + query + "' | grep '=>'")
	}
}
