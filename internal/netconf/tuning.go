package netconf

import (
	"strconv"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Origin is where the value of a setting came from.
type Origin string

// The origins, from the strongest to the weakest.
const (
	FromConfig   Origin = "config"
	FromNetwork  Origin = "defaults-for-network"
	FromDefaults Origin = "defaults"
	BuiltIn      Origin = "built-in"
	// FromLastADD is a value that an earlier ADD left, where nothing says who set it.
	FromLastADD Origin = ""
)

// Tuning is the settings that the node's defaults file can give too.
type Tuning struct {
	Cooldown time.Duration
	Policy   Policy
	Keeping
	Reclaim bool
	// LockWait is the key lockTimeout.
	LockWait time.Duration
	// Origins has one for each of [TuningKeys].
	Origins [tunableCount]Origin
}

// tunable is one key of a [Tuning].
type tunable struct {
	key string
	// read sets the key's default if raw is nil or wrong.
	read func(t *Tuning, raw rawJSON) error
	text func(t Tuning) string
}

// The places of cooldownPolicy and history among the tunables, and their number.
const policyAt, historyAt, tunableCount = 1, 3, 6

var tunables = [tunableCount]tunable{
	{"cooldown", func(t *Tuning, raw rawJSON) (err error) {
		t.Cooldown, err = duration("cooldown", raw, DefaultCooldown)
		return err
	}, func(t Tuning) string { return t.Cooldown.String() }},
	policyAt: {"cooldownPolicy", func(t *Tuning, raw rawJSON) (err error) {
		t.Policy, err = policy(raw)
		return err
	}, func(t Tuning) string { return string(t.Policy) }},
	{"sticky", func(t *Tuning, raw rawJSON) (err error) {
		t.Sticky, err = duration("sticky", raw, 0)
		return err
	}, func(t Tuning) string { return t.Sticky.String() }},
	historyAt: {"history", func(t *Tuning, raw rawJSON) (err error) {
		t.HistorySize, err = historySize(raw)
		return err
	}, func(t Tuning) string { return strconv.FormatInt(t.HistorySize, 10) }},
	{"reclaim", func(t *Tuning, raw rawJSON) (err error) {
		t.Reclaim, err = boolean("reclaim", raw, true)
		return err
	}, func(t Tuning) string { return strconv.FormatBool(t.Reclaim) }},
	{"lockTimeout", func(t *Tuning, raw rawJSON) (err error) {
		t.LockWait, err = duration("lockTimeout", raw, DefaultLockTimeout)
		return err
	}, func(t Tuning) string { return t.LockWait.String() }},
}

// TuningKeys returns the keys of a [Tuning].
func TuningKeys() (keys []string) {
	for _, t := range tunables {
		keys = append(keys, t.key)
	}
	return keys
}

// Setting is one key of a [Tuning], for reports. The fields are documented output.
type Setting struct {
	Key    string `json:"key"`
	Value  string `json:"value"`
	Origin Origin `json:"from"`
}

// List returns each setting.
func (t Tuning) List() (all []Setting) {
	for i, key := range tunables {
		all = append(all, Setting{key.key, key.text(t), t.Origins[i]})
	}
	return all
}

// PolicyIsSet is false if the policy is only the built-in one, which depends on the caller.
func (t Tuning) PolicyIsSet() bool { return t.Origins[policyAt] != BuiltIn }

// readTuning returns an error or nil for each key. A key that is wrong gets its built-in value.
func readTuning(ipam object, defaults Defaults, network ident.Network) (t Tuning, errs []error) {
	for i, key := range tunables {
		raw, origin := ipam.get(key.key), FromConfig
		if raw == nil {
			raw, origin = defaults.get(network, key.key)
		}
		t.Origins[i], errs = origin, append(errs, key.read(&t, raw))
	}
	return t, errs
}

// Under returns what the config that gave t would give now, under these defaults.
func (t Tuning) Under(defaults Defaults, network ident.Network) Tuning {
	for i, key := range tunables {
		raw, origin := defaults.get(network, key.key)
		if was := t.Origins[i]; was != FromConfig && was != FromLastADD && (was != BuiltIn || origin != BuiltIn) {
			t.Origins[i], _ = origin, key.read(&t, raw) // the defaults have been checked
		}
	}
	return t
}
