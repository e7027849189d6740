package leaser

import (
	"testing"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
)

func TestOnlySilenceVacatesAnAddress(t *testing.T) {
	occupied := nodeplan.Held{Readiness: nodeplan.Occupied, Occupant: "02:00:00:00:00:01"}
	for answer, isVacated := range map[probe.Answer]bool{{}: true, {Doubt: "no such link", HasFailed: true}: false} {
		l := &Leaser{checks: newChecks()}
		for range 2 {
			must(t, l.markAnswer(t.Context(), occupied, answer, 0))
		}
		if l.vacated[occupied.Key] != isVacated {
			t.Errorf("after %+v twice, got vacated %v", answer, !isVacated)
		}
	}
}
