// Package check finds why pods get no address, or a wrong one: in CNI configs, and on a node.
package check

import (
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/store"
)

// The codes that files alone can show.
const (
	Unreadable   output.Code = "unreadable"
	NoConfig     output.Code = "no-config"
	Syntax       output.Code = "syntax"
	NotLoaded    output.Code = "not-loaded"
	Invalid      output.Code = "invalid-config"
	NoRange      output.Code = "no-range"
	NoEffect     output.Code = "no-effect"
	UnknownKey   output.Code = "unknown-key"
	RangeEdge    output.Code = "range-edge"
	StrayGateway output.Code = "stray-gateway"
	SameOnAll    output.Code = "same-range-on-every-node"
	Overlap      output.Code = "overlap"
	BridgeShared output.Code = "bridge-shared"
	Shadowed     output.Code = "shadowed"
	Whereabouts  output.Code = "whereabouts-keys"
	BadDefaults  output.Code = "defaults-file"
)

// The codes that take a node.
const (
	AddFails      output.Code = "add-fails"
	CutOff        output.Code = "cut-off"
	BridgeAddress output.Code = "bridge-address"
	BridgeFull    output.Code = "bridge-full"
	SubnetClash   output.Code = "subnet-clash"
	AddressTaken  output.Code = "address-taken"
	NoLink        output.Code = "no-link"
	NoIPv6        output.Code = "no-ipv6"
	NoFile        output.Code = "no-file"
	NotReady      output.Code = "network-not-ready"
	NoPlugin      output.Code = "no-plugin"
	OldPlugin     output.Code = "old-plugin"
	Drift         output.Code = "drift"
	StockIgnores  output.Code = "stock-ignores"
	DataDir       output.Code = "data-dir"
	SharedDataDir output.Code = "shared-data-dir"
	LockHeld      output.Code = "lock-held"
	NoEvidence    output.Code = "no-evidence"
	CannotAsk     output.Code = "cannot-ask"
	NoCollector   output.Code = "no-collector"
	NoLeaser      output.Code = "no-leaser"
	Conflict      output.Code = "conflict"
	Leaked        output.Code = "leaked"
	Full          output.Code = "full"
	MaxPods       output.Code = "max-pods"
	Cooldown      output.Code = "cooldown"
)

// Codes returns all of them.
func Codes() []output.Code {
	return []output.Code{
		Unreadable, NoConfig, Syntax, NotLoaded, Invalid, NoRange, NoEffect, UnknownKey, RangeEdge, StrayGateway,
		SameOnAll, Overlap, BridgeShared, Shadowed, Whereabouts, BadDefaults,
		AddFails, CutOff, BridgeAddress, BridgeFull, SubnetClash, AddressTaken,
		NoLink, NoIPv6, NoFile, NotReady, NoPlugin, OldPlugin, Drift, StockIgnores, DataDir, SharedDataDir, LockHeld,
		NoEvidence, CannotAsk, NoCollector, NoLeaser, Conflict, Leaked, Full, MaxPods, Cooldown,
	}
}

// Problem is one that is being put together.
type Problem output.Problem

// onNode returns a problem that is in no file.
func onNode(code output.Code, message, remedy string) Problem {
	return Problem{Code: code, Message: message, Remedy: remedy}
}

// then gives the remedy its commands, which are printed first.
func (p Problem) then(steps ...advice.Step) Problem {
	p.Steps = steps
	return p
}

// Result is the outcome of a check.
type Result struct {
	output.Check

	reader advice.Reader
	// facts is nil in a check of files alone.
	facts *Facts
	// said has what has been said, since two files can name one network.
	said map[string]bool
	// found counts the problems and warnings, even those that were said before.
	found int
	// configs are all that were read, and networks the users of host-local's files among them.
	configs  []*source
	networks []network
	listDirs map[string]store.Network
	// ofWhereabouts are the ranges of configs with that IPAM, and sharedRanges the IPAMRanges in manifests.
	ofWhereabouts []whereaboutsRange
	sharedRanges  []sharedRange
	// These are of a node: its networks by name, its plugins by path, and how many subnets remedies have offered.
	usage   map[store.Network][]*node.Usage
	answers map[string]answer
	offered int
}

// NewResult returns one with nothing in it.
func NewResult(reader advice.Reader) *Result {
	return &Result{
		Check:  output.Check{Problems: []output.Problem{}, Warnings: []output.Problem{}, Passed: []string{}, Skipped: []string{}},
		reader: reader, said: map[string]bool{}, listDirs: map[string]store.Network{},
	}
}

func (r *Result) isNew(text string) bool {
	wasSaid := r.said[text]
	r.said[text] = true
	return !wasSaid
}

// report makes p a problem if it is certain, and otherwise a warning.
func (r *Result) report(certain bool, p Problem) {
	if len(p.Steps) > 0 {
		p.Remedy = strings.TrimSpace("run: " + r.reader.Steps(string(p.Code), p.Steps...) + "\n" + p.Remedy)
	}
	r.found++
	if !r.isNew(strings.Join([]string{p.File, p.Key, p.Message}, "\n")) {
		return
	}
	if certain {
		r.Problems = append(r.Problems, output.Problem(p))
	} else {
		r.Warnings = append(r.Warnings, output.Problem(p))
	}
}

func (r *Result) fail(p Problem) { r.report(true, p) }
func (r *Result) warn(p Problem) { r.report(false, p) }

func (r *Result) pass(text string) {
	if r.isNew(text) {
		r.Passed = append(r.Passed, text)
	}
}

func (r *Result) skip(text string) {
	if r.isNew(text) {
		r.Skipped = append(r.Skipped, text)
	}
}

// Ignore drops the problems and warnings that have one of the codes.
func (r *Result) Ignore(codes []output.Code) {
	ignored := func(p output.Problem) bool { return slices.Contains(codes, p.Code) }
	r.Problems, r.Warnings = slices.DeleteFunc(r.Problems, ignored), slices.DeleteFunc(r.Warnings, ignored)
}
