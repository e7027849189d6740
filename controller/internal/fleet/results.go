package fleet

import (
	"encoding/json"
	"iter"
	"time"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// These types are the parts of ipam-gc's documented JSON that the tables need. Nodes may
// run another release than this program, so each has only what it reads.

type pod struct{ Namespace, Name string }

func (p pod) String() string {
	switch {
	case p.Name == "":
		return "-"
	case p.Namespace == "":
		return p.Name
	}
	return p.Namespace + "/" + p.Name
}

type binary struct {
	Plugin  string `json:"plugin"`
	Version string `json:"version"`
}

type statusResult struct {
	Networks []networkStatus
	Plugin   struct{ HostLocal, IPAMLocal binary }
}

type networkStatus struct {
	Network, CooldownPolicy, Supply string
	RangeSets                       []setStatus
	Outside                         setStatus
	Verdicts                        map[string]int
}

type setStatus struct {
	Ranges        []string
	Capacity      string
	Used, Cooling int
	Leaked        *int
}

type findingsResult struct {
	Findings []struct {
		Network, Address, Owner, Verdict, Reason, Action string
		Pod                                              pod
	}
	Withheld []struct {
		Network, Address, Owner, State string
		LeftSeconds                    int
		Pod                            pod
	}
}

type holding struct {
	Network, Address, Owner, EndedBy, Why string
	Pod                                   pod
	From, To                              time.Time
	Approximate                           bool
}

type historyResult struct {
	Complete          bool
	Holdings, Nearest []holding
	Refusals          []struct {
		Network, Cause string
		Pod            pod
		Time           time.Time
	}
	Notes []string
}

type checkResult struct {
	Problems, Warnings []nodestate.Problem
}

type mendResult struct {
	DryRun   bool
	Commands []string
}

// results yields each node that gave one, with its result.
func results[R statusResult | findingsResult | historyResult | checkResult | mendResult](
	answers []Answer,
) iter.Seq2[string, R] {
	return func(yield func(string, R) bool) {
		for _, a := range answers {
			var result R
			if json.Unmarshal(a.Result, &result) == nil && !yield(a.Node, result) {
				return
			}
		}
	}
}
