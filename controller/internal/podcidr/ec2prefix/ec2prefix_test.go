package ec2prefix

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/assigner"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/ec2test"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
)

func TestSource(t *testing.T) {
	const id, want = "i-0123456789abcdef0", "2001:db8:0:1:a::/80"
	type interfaces = []ec2test.Interface
	primary := func(prefixes ...string) interfaces { return interfaces{{Prefixes: prefixes}} }
	paged := append(interfaces{{Device: 1, Prefixes: []string{"2001:db8::/80"}}, {Card: 1, Prefixes: []string{"2001:db8:0:0:1::/80"}}}, primary(want)...)
	for name, c := range map[string]struct {
		providerID string
		attached   interfaces
		failures   []ec2test.Failure
		calls      int
		text       string
		kind       error
	}{
		"zone":              {"aws:///eu-west-1a/" + id, primary(want), nil, 1, want, nil},
		"no zone":           {"aws:////" + id, primary(want), nil, 1, want, nil},
		"bare":              {id, primary(want), nil, 1, want, nil},
		"on the last page":  {id, paged, nil, 3, want, nil},
		"lowest free":       {id, primary("2001:db8:0:1:b::/80", want, "2001:db8:0:1:1::/80"), nil, 1, want, nil},
		"throttled mid-way": {id, paged, []ec2test.Failure{{}, ec2test.Throttled}, 4, want, nil},
		"internal error":    {id, primary(want), []ec2test.Failure{ec2test.Internal}, 2, want, nil},
		"denied":            {id, primary(want), []ec2test.Failure{ec2test.Denied}, 1, "UnauthorizedOperation", nil},
		"not a prefix":      {id, primary("10.0.0.0/28"), nil, 1, `"10.0.0.0/28" as an IPv6 prefix`, nil},
		"no prefix yet":     {id, primary(), nil, 1, "none is delegated", assigner.ErrNotYet},
		"only a secondary":  {id, paged[:1], nil, 1, "none is delegated", assigner.ErrNotYet},
		"unknown instance":  {id, nil, nil, 1, id, assigner.ErrNotYet},
		"a dead Node's":     {id, primary("2001:db8:0:1:1::/80"), nil, 1, "overlaps the CIDRs of dead", assigner.ErrNotYet},
		"no ID yet":         {"", nil, nil, 0, "spec.providerID", assigner.ErrNotYet},
		"Fargate":           {"aws:///eu-west-1a/0a1b2c/fargate-ip-10-0-0-1.eu-west-1.compute.internal", nil, nil, 0, "Fargate", assigner.ErrNever},
		"another cloud":     {"gce://project/zone/" + id, nil, nil, 0, "gce://", assigner.ErrNever},
		"a filter wildcard": {"i-*", nil, nil, 0, `"i-*"`, assigner.ErrNever},
	} {
		t.Run(name, func(t *testing.T) {
			server := ec2test.Start(t)
			server.Attach(id, c.attached...)
			server.Fail(c.failures...)
			woken := make(chan string, 1)
			take, err := New(t.Context(), func(node string) { woken <- node })
			if err != nil {
				t.Fatal(err)
			}
			var ledger cidrpool.Ledger
			ledger.Record("dead", []netip.Prefix{netip.MustParsePrefix("2001:db8:0:1:1::/80")})
			prefix, err := take(t.Context(), &ledger, nodes.Node{Name: "n", ProviderID: c.providerID})
			if errors.Is(err, assigner.ErrAsking) {
				prefix, err = take(t.Context(), &ledger, nodes.Node{Name: <-woken, ProviderID: c.providerID})
			}
			if got := fmt.Sprint(prefix, err); !strings.Contains(got, c.text) || server.Calls() != c.calls {
				t.Errorf("got %s in %d calls, want %s in %d", got, server.Calls(), c.text, c.calls)
			}
			for _, kind := range []error{assigner.ErrNotYet, assigner.ErrNever} {
				if errors.Is(err, kind) != errors.Is(c.kind, kind) {
					t.Errorf("got %v, want the kind %v", err, c.kind)
				}
			}
			if err == nil && ledger.Reserve("other", prefix) == nil {
				t.Error("the prefix was not reserved")
			}
		})
	}
}

func TestAThousandNodesShareAFewCalls(t *testing.T) {
	const count = 1000
	server, woken := ec2test.Start(t), make(chan string, count)
	take, err := New(t.Context(), func(node string) { woken <- node })
	if err != nil {
		t.Fatal(err)
	}
	var ledger cidrpool.Ledger
	for i := range count {
		id := fmt.Sprintf("i-%x", i+1)
		server.Attach(id, ec2test.Interface{Prefixes: []string{fmt.Sprintf("2001:db8:%x::/80", i+1)}})
		if _, err := take(t.Context(), &ledger, nodes.Node{Name: id, ProviderID: id}); !errors.Is(err, assigner.ErrAsking) {
			t.Fatal(err)
		}
	}
	for range count {
		id := <-woken
		if prefix, err := take(t.Context(), &ledger, nodes.Node{Name: id, ProviderID: id}); prefix.String() != "2001:db8:"+id[2:]+"::/80" {
			t.Fatal(id, prefix, err)
		}
	}
	if t.Log(server.Calls(), " calls"); server.Calls() > 50 {
		t.Fatal("want at most 50")
	}
}

func TestFailedCallsBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		b := &batcher{wake: func(string) {}, wanted: make(chan struct{}, 1), waiters: map[string][]string{}, answers: map[string]answer{}}
		b.describe = func(context.Context, []string) (map[string]answer, error) {
			calls.Add(1)
			return nil, errors.New("throttled")
		}
		go b.run(t.Context())
		for range 600 {
			b.forget("i-1")
			b.ask("i-1", "n")
			time.Sleep(time.Second)
		}
		if calls.Load() < 10 || calls.Load() > 16 {
			t.Fatal(calls.Load(), " calls in ten minutes; want about one a minute")
		}
	})
}

func TestRegionIsNeeded(t *testing.T) {
	ec2test.Start(t)
	t.Setenv("AWS_REGION", "")
	if _, err := New(t.Context(), nil); !strings.Contains(fmt.Sprint(err), "AWS_REGION") {
		t.Fatal(err)
	}
}

func FuzzProviderID(f *testing.F) {
	for _, seed := range []string{"aws:///z/i-0a", "aws:////i-0a", "i-0a\n", "aws:///z/i-0a/i-0b", "i-"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, id string) {
		instance, err := instanceOf(id)
		if digits, ok := strings.CutPrefix(instance, "i-"); err == nil && (!ok || digits == "" || strings.Trim(digits, "0123456789abcdef") != "" || !strings.HasSuffix(id, instance)) {
			t.Fatalf("%q gave %q", id, instance)
		}
	})
}
