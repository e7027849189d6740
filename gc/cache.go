package gc

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/ipamlocal/ipam-local/store"
)

// This file has what a survey reads of libcni's cache.

// Containers is a set of IDs.
type Containers map[store.ContainerID]bool

// CacheReader returns the entries of some containers as they are now. For a nil set it returns every entry.
// With an error, it returns those that it could read.
type CacheReader func(Containers) ([]CacheEntry, error)

// rereadCache reads the entries of the containers that may be freed, unless it has done so since the last look.
// A sandbox may have started and ended since the cache was first read, and only its entry shows its host ports.
// It reports whether it has read any, so that they must be judged again.
func (p *pass) rereadCache(read CacheReader) bool {
	ids := Containers{}
	want := func(id store.ContainerID) {
		if !p.reread[id] {
			ids[id] = true
		}
	}
	for i := range p.report.Networks {
		n := &p.report.Networks[i]
		for _, f := range n.Findings {
			mayBeFreed := f.Verdict == Leaked || (p.by.mayOverrule() && f.Verdict != "" && !inUse(&f))
			if mayBeFreed && f.era == thisBoot {
				want(f.Owner.ID)
			}
		}
		for _, record := range n.deadWithLostFile {
			if record.Boot == p.now.Boot {
				want(record.Owner.ID)
			}
		}
	}
	if read == nil || len(ids) == 0 {
		return false
	}
	entries, err := read(ids)
	// A cache that we may not read is another user's, whose containers are in other data directories.
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		p.cacheErr = err
	}
	hadEntries := false
	for id := range ids {
		p.reread[id] = true
		hadEntries = hadEntries || len(p.cache[id]) > 0
		delete(p.cache, id)
	}
	p.addCacheEntries(entries)
	return hadEntries || len(entries) > 0 || p.cacheErr != nil
}

func (o *observations) addCacheEntries(entries []CacheEntry) {
	for i, entry := range entries {
		o.cache[entry.Owner.ID] = append(o.cache[entry.Owner.ID], &entries[i])
	}
}

// mayHaveHostPorts is true too for a container whose entries could not be read.
func (o *observations) mayHaveHostPorts(id store.ContainerID) bool {
	isUnknown := o.cacheErr != nil && o.reread[id]
	return isUnknown || slices.ContainsFunc(o.cache[id], func(e *CacheEntry) bool { return e.HasPortMappings })
}

// isMappedRecord goes by the boot, since no rule outlives one.
func (o *observations) isMappedRecord(r *store.Record) bool {
	return r.Boot == o.now.Boot && o.mayHaveHostPorts(r.Owner.ID)
}

// noteIfRunning looks for a newer sandbox under an ID that has host ports, as podman starts one.
func (o *observations) noteIfRunning(id store.ContainerID) {
	if o.mayHaveHostPorts(id) {
		o.running[id] = o.listingOf(id).isLive() || o.cachedNetNS(id, false).mayHaveAPod()
	}
}

// cached returns libcni's entry for a reservation's owner, or nil.
func (o *observations) cached(network store.Network, owner store.Owner) *CacheEntry {
	for _, entry := range o.cache[owner.ID] {
		if entry.Network == network && owner.Covers(entry.Owner) {
			return entry
		}
	}
	return nil
}
