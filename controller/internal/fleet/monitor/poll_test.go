package monitor

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
)

func TestBadAgentsAreNamedForWhatTheyAre(t *testing.T) {
	say := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
	}
	for name, c := range map[string]struct {
		agent http.HandlerFunc
		want  ipamnode.Agent
	}{
		"another server": {http.NotFound, ipamnode.Garbled},
		"rubbish":        {say("\x00<html>"), ipamnode.Garbled},
		"other JSON":     {say(`{"mode":"collect","supply":"plenty"}`), ipamnode.Garbled},
		"silent":         {func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, ipamnode.Silent},
		"hangs up":       {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, ipamnode.Silent},
		"endless": {func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; _, err = w.Write(make([]byte, 1<<16)) {
			}
		}, ipamnode.Garbled},
		"long text": {say(`{"mode":"collect","supply":"none","version":"\u001b[2J` + strings.Repeat("x", 9999) + `"}`), ipamnode.Answering},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := httptest.NewServer(c.agent)
			defer server.Close()
			var poller Poller
			defer poller.Close()
			got := poller.Poll(t.Context(), Agent{Pod: "p", Address: server.Listener.Addr().String()})
			if got.Agent != c.want || len(got.State.Version) > 128 || strings.Contains(got.State.Version, "\x1b") {
				t.Fatalf("want %s, got %+v", c.want, got)
			}
		})
	}
}
