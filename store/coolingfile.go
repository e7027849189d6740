package store

import (
	"bytes"
	"errors"
	"sort"
	"time"

	"golang.org/x/sys/unix"
)

// coolingFile is the open file of stamps.
type coolingFile struct{ fd, count int }

// errNoStamps means that there is no cooling file of a known format and this boot.
// Any other error may pass, and is no reason to replace the file.
var errNoStamps = errors.New("no stamps")

func (s *side) openCooling(boot BootID, flags int) (coolingFile, error) {
	d := s.top(false)
	if d == nil {
		return coolingFile{}, errNoStamps
	}
	fd, st, err := d.open(coolingName, flags)
	if isAbsent(err) || errors.Is(err, errNotRegular) {
		return coolingFile{}, errNoStamps
	}
	if err != nil {
		return coolingFile{}, err
	}
	header, err := readAt(fd, make([]byte, stampSize), 0)
	// Rounding down leaves a torn last stamp to be overwritten.
	count := st.Size/stampSize - 1
	known := bytes.Equal(header, coolingHeader(coolingMagic, boot)) ||
		bytes.Equal(header, coolingHeader(coolingMagic1, boot))
	switch {
	case err != nil:
	case !known && boot == "":
		err = errors.New("the boot ID could not be read")
	case !known || count > 2*maxStamps:
		err = errNoStamps
	default:
		return coolingFile{fd, int(count)}, nil
	}
	unix.Close(fd)
	return coolingFile{}, err
}

// read returns the stamps that it could read, and whether those are all of them.
func (f coolingFile) read(from, count int) (raw []byte, complete bool) {
	raw, _ = readAt(f.fd, make([]byte, count*stampSize), int64(from+1)*stampSize)
	return raw[:len(raw)/stampSize*stampSize], len(raw) == count*stampSize
}

// readCooling passes over the expired stamps at the start of the file.
func (s *side) readCooling(now Instant, cooldown time.Duration) *Cooling {
	c := &Cooling{now: now.Uptime, cooldown: cooldown}
	f, err := s.openCooling(now.Boot, unix.O_RDONLY)
	if err != nil {
		return c
	}
	defer unix.Close(f.fd)
	// Bisect by the page, and take a damaged stamp for a fresh one: both can
	// only make us read more than we need.
	const page = 4096 / stampSize
	expired := page * sort.Search(f.count/page, func(p int) bool {
		last, ok := f.read((p+1)*page-1, 1)
		return !ok || !rawStamp(last).whole() || now.Uptime-rawStamp(last).uptime() < cooldown
	})
	raw, complete := f.read(expired, f.count-expired)
	c.raw, c.stored = raw, len(raw)
	if complete {
		c.expired = expired
	}
	return c
}

func (s *side) replaceCooling(boot BootID, stamps []byte) {
	s.replace(coolingName, append(coolingHeader(coolingMagic, boot), stamps...))
}

func (s *side) appendStamps(boot BootID, stamps []byte) {
	s.top(true) // so that a passing failure to open it is not taken for a missing file
	f, err := s.openCooling(boot, unix.O_RDWR)
	if errors.Is(err, errNoStamps) && s.dir != nil {
		s.replaceCooling(boot, stamps)
	}
	if err != nil {
		return
	}
	defer unix.Close(f.fd)
	if f.count < maxStamps {
		_ = writeAt(f.fd, stamps, int64(f.count+1)*stampSize)
	} else if newerHalf, complete := f.read(f.count-maxStamps/2, maxStamps/2); complete {
		s.replaceCooling(boot, append(newerHalf, stamps...))
	}
}

// Cooling returns the stamps that are newer than cooldown, those of this transaction included.
func (tx *Tx) Cooling(cooldown time.Duration) *Cooling {
	c := tx.side.readCooling(tx.now, cooldown)
	c.raw = append(c.raw, tx.stamps...)
	return c
}

// PruneCooling drops from the file the stamps that had expired when this transaction read c, once they are most of it.
func (tx *Tx) PruneCooling(c *Cooling) {
	if stored := c.raw[:c.stored]; c.expired >= max(minExpired, len(stored)/stampSize) {
		tx.side.replaceCooling(tx.now.Boot, stored)
	}
}
