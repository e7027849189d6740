//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
)

// writePod writes one of about 4 KiB, as a Deployment's is. Its addresses are of no range.
func writePod(w http.ResponseWriter, i int) {
	variables := strings.Repeat(`{"name":"SOME_SETTING","value":"some value of an ordinary length"},`, 50)
	status := fmt.Sprintf(`[{"name":"pods","interface":"eth0","ips":["100.%d.%d.%d"]}]`, 64+i>>16, i>>8&255, i&255)
	fmt.Fprintf(w, `{"metadata":{"name":"web-%[1]d","namespace":"default","uid":"%[1]d","labels":{"app":"web"},"annotations":{%[2]q:%[3]q}},
		"spec":{"nodeName":"n%[4]d","containers":[{"name":"web","image":"web","env":[%[5]s{"name":"LAST"}]}]},"status":{"phase":"Running"}}`,
		i, foreign.NetworkStatusAnnotation, status, i/30, variables)
}

// servePods makes up the list of the Pods that have not ended, since an API server on the same cores cannot hold so many.
// It serves only pages.
func servePods(count int) func(http.ResponseWriter, *http.Request, http.Handler) {
	return func(w http.ResponseWriter, r *http.Request, apiServer http.Handler) {
		query := r.URL.Query()
		if r.URL.Path != "/api/v1/pods" || query.Get("fieldSelector") != foreign.NotEnded {
			apiServer.ServeHTTP(w, r)
			return
		}
		limit, err := strconv.Atoi(query.Get("limit"))
		if err != nil {
			http.Error(w, "the request has no limit", http.StatusBadRequest)
			return
		}
		first, _ := strconv.Atoi(query.Get("continue")) // the first page has none
		end, next := min(first+limit, count), ""
		if end < count {
			next = strconv.Itoa(end)
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"metadata":{"resourceVersion":"1","continue":%q},"items":[`, next)
		for i := first; i < end; i++ {
			if writePod(w, i); i+1 < end {
				fmt.Fprint(w, ",")
			}
		}
		fmt.Fprint(w, "]}")
	}
}

// readPods returns the CPU seconds of a new monitor, until it has read so many.
func readPods(b *testing.B, count int) (cpu float64) {
	s := newSharing(b)
	s.makeRange("served", unprobed("10.1.0.0/16"))
	earlier, h := s.startMonitor(), s.newAskingHost("real")
	h.adding(1, "served")()
	s.awaitReady("served")
	earlier.end(syscall.SIGTERM)

	s.connectThrough(servePods(count))
	began, monitor := time.Now(), s.startMonitor()
	read := monitor.whenLogged(b, "read the Pods")
	h.adding(1, "served")()
	granted, reading := time.Since(began), (<-read).Sub(began)
	s.compare("a served range's first grant, against the reading", granted.Seconds()*1000, reading.Seconds()*1000, 1)
	s.limit("the monitor's peak MiB", monitor.peakMiB(b), 300)
	b.ReportMetric(0, "ns/op")
	return monitor.cpuSeconds(b)
}

func BenchmarkSharedPods(b *testing.B) {
	var few, many float64
	b.Run("15000", func(b *testing.B) { few = readPods(b, 15_000) })
	b.Run("150000", func(b *testing.B) { many = readPods(b, 150_000) })
	if b.Logf("CPU seconds: %.2f and %.2f", few, many); few > 0 && many > 15*few {
		b.Errorf("missed: ten times the Pods take %.1f times the CPU", many/few)
	}
}
