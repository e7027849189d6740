package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// stopsPods reports whether a problem with this code says why ADD fails.
func stopsPods(code output.Code) bool {
	return slices.Contains([]output.Code{
		Syntax, NotLoaded, Invalid, NoRange, BridgeShared, BridgeAddress, NoLink, NoIPv6, NoFile, NoPlugin, OldPlugin, DataDir,
	}, code)
}

// runsLoopback reports whether the runtime runs that plugin for each pod, as containerd does though no file names it.
func (f *Facts) runsLoopback() bool {
	return slices.ContainsFunc(f.Runtime.Configs, func(config []byte) bool { return netconf.NameOf(config) == "cni-loopback" })
}

// rehearse tries a config's plugins, unless a rule has already said why they fail, with a better remedy than theirs.
func (r *Result) rehearse(s *source) {
	isExplained := func(p output.Problem) bool { return p.File == s.file && stopsPods(p.Code) }
	if s.spare || s.kind != "" || s.name != "" || slices.ContainsFunc(r.Problems, isExplained) {
		return
	}
	f := r.facts
	stage := rehearsal.Stage{BinDirs: f.Plugins.All(), Memory: f.Rehearsals}
	script, err := stage.Script(s.file, s.text, f.SetsOf)
	if err != nil {
		r.skip(s.file + " was not rehearsed: " + err.Error())
		return
	}
	isUnknownRange := func(n network) bool { return n.source == s && n.SharedRange() != "" && len(n.sets) == 0 }
	if slices.ContainsFunc(r.networks, isUnknownRange) {
		r.skip(s.file + " was not rehearsed: the node does not know its shared range")
		return
	}
	script.Loopback = s.chosen && f.runsLoopback()
	if len(script.LeftOut) > 0 {
		r.skip(fmt.Sprintf("the rehearsal of %s leaves out %s: not installed, or not known to keep to its own namespaces",
			s.file, strings.Join(script.LeftOut, ", ")))
	}
	if len(script.Steps) == 0 {
		return
	}
	switch outcome := r.runAsTheRuntimeWould(stage, &script); {
	case outcome.Obstacle != "":
		r.skip(s.file + " was not rehearsed: " + outcome.Obstacle)
	case outcome.Failure != "":
		key := stage.Blame(f.Context, script)
		remedy := "mend what the plugin's error names"
		if key != "" {
			remedy = "mend or remove " + key + ": the rehearsal works without it"
		}
		r.fail(s.problem(AddFails, key, fmt.Sprintf("network %s fails in a rehearsal: %s", script.Network, outcome.Failure), remedy))
	default:
		r.pass(fmt.Sprintf("%s: ADD and DEL work in a rehearsal with %s", s.file, strings.Join(script.Types(), ", ")))
	}
}

// runAsTheRuntimeWould sets the script's version, and runs it. Of a config's cniVersions, a runtime with a new libcni
// takes the newest, and one with an old libcni takes none. If the runtime does not say which it is, either may work.
func (r *Result) runAsTheRuntimeWould(stage rehearsal.Stage, script *rehearsal.Script) rehearsal.Outcome {
	f := r.facts
	loaded, isLoaded := f.Runtime.CNIVersions[script.Network]
	if isLoaded && script.PlainVersion == loaded {
		script.CNIVersion = loaded
	}
	outcome := stage.Run(f.Context, *script)
	if outcome.Failure == "" || isLoaded || script.PlainVersion == script.CNIVersion {
		return outcome
	}
	r.skip(fmt.Sprintf("whether the runtime reads the cniVersions of network %s: the rehearsal fails at %s, and so was run at %s",
		script.Network, script.CNIVersion, script.PlainVersion))
	script.CNIVersion = script.PlainVersion
	return stage.Run(f.Context, *script)
}
