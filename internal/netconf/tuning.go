package netconf

import (
	"strconv"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// Origin is where the value of a setting came from.
type Origin string

// The origins, from the strongest to the weakest.
const (
	FromSharedRange Origin = "shared-range"
	FromConfig      Origin = "config"
	FromNetwork     Origin = "defaults-for-network"
	FromDefaults    Origin = "defaults"
	BuiltIn         Origin = "built-in"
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
	read func(t *Tuning, raw value) error
	text func(t Tuning) string
}

// The places of some keys among the tunables, and their number.
const cooldownAt, policyAt, stickyAt, historyAt, tunableCount = 0, 1, 2, 3, 6

var tunables = [tunableCount]tunable{
	cooldownAt: {"cooldown", func(t *Tuning, raw value) (err error) {
		t.Cooldown, err = duration("cooldown", raw, DefaultCooldown)
		return err
	}, func(t Tuning) string { return t.Cooldown.String() }},
	policyAt: {"cooldownPolicy", func(t *Tuning, raw value) (err error) {
		t.Policy, err = policy(raw)
		return err
	}, func(t Tuning) string { return string(t.Policy) }},
	stickyAt: {"sticky", func(t *Tuning, raw value) (err error) {
		t.Sticky, err = duration("sticky", raw, 0)
		return err
	}, func(t Tuning) string { return t.Sticky.String() }},
	historyAt: {"history", func(t *Tuning, raw value) (err error) {
		t.HistorySize, err = historySize(raw)
		return err
	}, func(t Tuning) string { return strconv.FormatInt(t.HistorySize, 10) }},
	{"reclaim", func(t *Tuning, raw value) (err error) {
		t.Reclaim, err = boolean("reclaim", raw, true)
		return err
	}, func(t Tuning) string { return strconv.FormatBool(t.Reclaim) }},
	{"lockTimeout", func(t *Tuning, raw value) (err error) {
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

// inOrder returns the values in the order of the tunables.
func (k tuningKeys) inOrder() [tunableCount]value {
	return [...]value{
		k.Cooldown.value, k.CooldownPolicy.value, k.Sticky.value, k.History.value, k.Reclaim.value, k.LockTimeout.value,
	}
}

// List returns each setting, for reports.
func (t Tuning) List() (all []output.Setting) {
	for i, key := range tunables {
		all = append(all, output.Setting{Key: key.key, Value: key.text(t), Origin: string(t.Origins[i])})
	}
	return all
}

// PolicyIsSet is false if the policy is only the built-in one, which depends on the caller.
func (t Tuning) PolicyIsSet() bool { return t.Origins[policyAt] != BuiltIn }

// readTuning returns an error or nil for each key. A key that is wrong gets its built-in value.
func readTuning(config tuningKeys, defaults Defaults, network ident.Network) (t Tuning, errs []error) {
	for i, v := range config.inOrder() {
		t.Origins[i] = FromConfig
		if v == nil {
			v, t.Origins[i] = defaults.get(network, i)
		}
		errs = append(errs, tunables[i].read(&t, v))
	}
	return t, errs
}

// Under returns what the config that gave t would give now, under these defaults.
func (t Tuning) Under(defaults Defaults, network ident.Network) Tuning {
	for i, was := range t.Origins {
		v, origin := defaults.get(network, i)
		// A built-in value stays as it was saved, since the built-in policy depends on the caller.
		if was == FromSharedRange || was == FromConfig || was == FromLastADD || (was == BuiltIn && origin == BuiltIn) {
			continue
		}
		t.Origins[i] = origin
		_ = tunables[i].read(&t, v) // the defaults have been checked
	}
	return t
}
