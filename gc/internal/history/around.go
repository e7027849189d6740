package history

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
)

const (
	// nearLines on each side of a moment hold an address's holding then, and the next ones.
	nearLines = 6
	// clockSlack is how far a line's own time may be from the corrected one.
	clockSlack = time.Second
)

// around keeps only the lines that matter for one moment. Parsing every line of every
// address would take ten times as long as reading the log.
type around struct {
	atMillis int64
	count    int
	byAddr   map[string]*neighbours
	others   []numberedLine
	// boots has the times of each boot that its lines imply. lastBoot is that of the last line.
	boots    map[string]*bootTimes
	lastBoot *bootTimes
}

type bootTimes struct {
	id               string
	earliest, latest int64
}

type numberedLine struct {
	number int
	text   []byte
}

// neighbours has a ring of an address's last lines before the moment, and counts those after.
type neighbours struct {
	before         [nearLines]numberedLine
	earlier, later int
}

func newAround(at time.Time) *around {
	return &around{atMillis: at.UnixMilli(), byAddr: map[string]*neighbours{}, boots: map[string]*bootTimes{}}
}

// offer copies line if it may be needed.
func (a *around) offer(h *head, line []byte) {
	wall := h.millis(wallField)
	a.noteBoot(h[bootField], wall-h.millis(uptimeField))
	n := a.byAddr[string(h[addrField])]
	if n == nil {
		n = new(neighbours)
		a.byAddr[string(h[addrField])] = n
	}
	a.count++
	distance := time.Duration(wall-a.atMillis) * time.Millisecond
	switch {
	case string(h[actorField]) == string(eventlog.Observed): // it was logged late, so its place says nothing
	case distance.Abs() <= clockSlack:
	case distance < 0:
		slot := &n.before[n.earlier%nearLines]
		slot.number = a.count
		slot.text = append(slot.text[:0], line...)
		n.earlier++
		return
	case n.later == nearLines:
		return
	default:
		n.later++
	}
	a.others = append(a.others, numberedLine{a.count, slices.Clone(line)})
}

func (a *around) noteBoot(boot []byte, at int64) {
	if a.lastBoot == nil || a.lastBoot.id != string(boot) {
		a.lastBoot = a.boots[string(boot)]
		if a.lastBoot == nil {
			a.lastBoot = &bootTimes{string(boot), at, at}
			a.boots[a.lastBoot.id] = a.lastBoot
		}
	}
	a.lastBoot.earliest, a.lastBoot.latest = min(a.lastBoot.earliest, at), max(a.lastBoot.latest, at)
}

// clockWasSteady reports whether the lines' own times, by which they were chosen, were right.
func (a *around) clockWasSteady(l *log) bool {
	for quoted, implied := range a.boots {
		boot, _ := strconv.Unquote(quoted)
		booted, _ := l.bootTime(boot)
		if max(booted.Sub(time.UnixMilli(implied.earliest)), time.UnixMilli(implied.latest).Sub(booted)) > clockSlack {
			return false
		}
	}
	return true
}

// eachLine visits the kept lines, in the order of the log.
func (a *around) eachLine(visit func(*head, []byte)) {
	lines := a.others
	for _, n := range a.byAddr {
		lines = append(lines, n.before[:min(n.earlier, nearLines)]...)
	}
	slices.SortFunc(lines, func(x, y numberedLine) int { return cmp.Compare(x.number, y.number) })
	h := new(head)
	for _, line := range lines {
		h.split(line.text)
		visit(h, line.text)
	}
}
