// Package check finds why pods get no address, or a wrong one: in CNI configs, and on a node.
package check

import (
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/advice"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/store"
)

// Code is the stable name of a kind of problem or warning. docs/runbook.md has an entry for each.
type Code string

// The codes that files alone can show.
const (
	Unreadable   Code = "unreadable"
	NoConfig     Code = "no-config"
	Syntax       Code = "syntax"
	NotLoaded    Code = "not-loaded"
	Invalid      Code = "invalid-config"
	NoRange      Code = "no-range"
	NoEffect     Code = "no-effect"
	UnknownKey   Code = "unknown-key"
	RangeEdge    Code = "range-edge"
	StrayGateway Code = "stray-gateway"
	SameOnAll    Code = "same-range-on-every-node"
	Overlap      Code = "overlap"
	BridgeShared Code = "bridge-shared"
	Shadowed     Code = "shadowed"
	BadDefaults  Code = "defaults-file"
)

// The codes that take a node.
const (
	BridgeAddress Code = "bridge-address"
	BridgeFull    Code = "bridge-full"
	SubnetClash   Code = "subnet-clash"
	AddressTaken  Code = "address-taken"
	NoLink        Code = "no-link"
	NoIPv6        Code = "no-ipv6"
	NoFile        Code = "no-file"
	NotReady      Code = "network-not-ready"
	NoPlugin      Code = "no-plugin"
	OldPlugin     Code = "old-plugin"
	Drift         Code = "drift"
	StockIgnores  Code = "stock-ignores"
	DataDir       Code = "data-dir"
	SharedDataDir Code = "shared-data-dir"
	LockHeld      Code = "lock-held"
	NoEvidence    Code = "no-evidence"
	CannotAsk     Code = "cannot-ask"
	NoCollector   Code = "no-collector"
	Conflict      Code = "conflict"
	Leaked        Code = "leaked"
	Full          Code = "full"
	MaxPods       Code = "max-pods"
	Cooldown      Code = "cooldown"
)

// Codes returns all of them.
func Codes() []Code {
	return []Code{
		Unreadable, NoConfig, Syntax, NotLoaded, Invalid, NoRange, NoEffect, UnknownKey, RangeEdge, StrayGateway,
		SameOnAll, Overlap, BridgeShared, Shadowed, BadDefaults, BridgeAddress, BridgeFull, SubnetClash, AddressTaken,
		NoLink, NoIPv6, NoFile, NotReady, NoPlugin, OldPlugin, Drift, StockIgnores, DataDir, SharedDataDir, LockHeld,
		NoEvidence, CannotAsk, NoCollector, Conflict, Leaked, Full, MaxPods, Cooldown,
	}
}

// Problem is one thing that is wrong, or as a warning probably is. The fields are documented output.
type Problem struct {
	Code Code `json:"code"`
	// File and Key are empty for a problem of the node's.
	File    string `json:"file"`
	Key     string `json:"key"`
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
	// Steps are the commands that the remedy ends with, if it has any that must run on the node.
	Steps []advice.Step `json:"-"`
}

// onNode returns a problem that is in no file.
func onNode(code Code, message, remedy string) Problem {
	return Problem{Code: code, Message: message, Remedy: remedy}
}

// then ends the remedy with commands.
func (p Problem) then(steps ...advice.Step) Problem {
	p.Steps = steps
	return p
}

// Result is the outcome of a check. The fields are documented output.
type Result struct {
	Problems []Problem `json:"problems"`
	Warnings []Problem `json:"warnings"`
	// Passed says what was found to be in order.
	Passed []string `json:"passed"`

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
	// These are of a node: its networks by name, its plugins by path, and how many subnets remedies have offered.
	usage   map[store.Network][]*node.Usage
	answers map[string]answer
	offered int
}

// NewResult returns one with nothing in it.
func NewResult(reader advice.Reader) *Result {
	return &Result{
		Problems: []Problem{}, Warnings: []Problem{}, Passed: []string{},
		reader: reader, said: map[string]bool{}, listDirs: map[string]store.Network{},
	}
}

func (r *Result) isNew(text string) bool {
	defer func() { r.said[text] = true }()
	return !r.said[text]
}

// report makes p a problem if it is certain, and otherwise a warning.
func (r *Result) report(certain bool, p Problem) {
	if len(p.Steps) > 0 {
		p.Remedy = strings.TrimPrefix(p.Remedy+" run: "+r.reader.Steps(string(p.Code), p.Steps...), " ")
	}
	switch r.found++; {
	case !r.isNew(strings.Join([]string{p.File, p.Key, p.Message}, "\n")):
	case certain:
		r.Problems = append(r.Problems, p)
	default:
		r.Warnings = append(r.Warnings, p)
	}
}

func (r *Result) fail(p Problem) { r.report(true, p) }
func (r *Result) warn(p Problem) { r.report(false, p) }

func (r *Result) pass(text string) {
	if r.isNew(text) {
		r.Passed = append(r.Passed, text)
	}
}

// Ignore drops the problems and warnings that have one of the codes.
func (r *Result) Ignore(codes []Code) {
	ignored := func(p Problem) bool { return slices.Contains(codes, p.Code) }
	r.Problems, r.Warnings = slices.DeleteFunc(r.Problems, ignored), slices.DeleteFunc(r.Warnings, ignored)
}
