package monitor

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
)

func TestBadAgentsAreNamedForWhatTheyAre(t *testing.T) {
	say := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
	}
	for name, c := range map[string]struct {
		agent http.HandlerFunc
		want  v1alpha1.AgentState
	}{
		"another server": {http.NotFound, v1alpha1.Garbled},
		"rubbish":        {say("\x00<html>"), v1alpha1.Garbled},
		"other JSON":     {say(`{"mode":"collect","supply":"plenty"}`), v1alpha1.Garbled},
		"silent":         {func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, v1alpha1.Silent},
		"hangs up":       {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, v1alpha1.Silent},
		"endless": {func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; _, err = w.Write(make([]byte, 1<<16)) {
			}
		}, v1alpha1.Garbled},
		"long text": {say(`{"mode":"collect","supply":"none","version":"\u001b[2J` + strings.Repeat("x", 9999) + `"}`), v1alpha1.Answering},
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
