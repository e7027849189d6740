package history

import (
	"cmp"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// ChurnPeriod is how far back churn is measured.
const ChurnPeriod = 24 * time.Hour

// Churn is how fast pods have come and gone in the last [ChurnPeriod] of this boot.
type Churn struct {
	// Refused counts the ADDs that failed because only cooling addresses were left.
	Refused int
	// RefusedFull counts those of the last quarter of an hour that found nothing free or cooling.
	RefusedFull int
	// Peak is the most pods that ended, or were refused so, within one cooldown. A
	// range needs that many addresses beyond those of its running pods.
	Peak int
}

// MeasureChurn reads the log. cooldown is the network's.
func MeasureChurn(s *store.Store, now store.Instant, cooldown time.Duration) (c Churn) {
	type demand struct {
		at  time.Duration
		who string
	}
	var (
		window   []demand
		inWindow = map[string]int{}
	)
	recent(s, now, ChurnPeriod, func(e eventlog.Event) {
		refused := e.Kind == eventlog.Refused && e.Why == string(eventlog.RefusedCooling)
		if e.Kind == eventlog.Refused && e.Why == string(eventlog.RefusedFull) && now.Uptime-e.Uptime < 15*time.Minute {
			c.RefusedFull++
		}
		if refused {
			c.Refused++
		} else if e.Kind != eventlog.Released || e.By != eventlog.ByDel || e.Held > e.Uptime {
			// Leaks are freed in heaps, long after their pods ended. And what an earlier boot left does not cool.
			return
		}
		// kubelet tries again with a new ID, so a pod counts by its name.
		who := cmp.Or(ident.FullName(e.Pod), string(e.Owner.ID))
		window = append(window, demand{e.Uptime, who})
		for inWindow[who]++; len(window) > 0 && e.Uptime-window[0].at >= cooldown; window = window[1:] {
			inWindow[window[0].who]--
			if inWindow[window[0].who] == 0 {
				delete(inWindow, window[0].who)
			}
		}
		c.Peak = max(c.Peak, len(inWindow))
	})
	return c
}
