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
	// earliestBoot and latestBoot bound the time of each boot that its lines imply.
	earliestBoot, latestBoot map[string]int64
	lastBoot                 string
	lastBootTime             int64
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
	return &around{atMillis: at.UnixMilli(), byAddr: map[string]*neighbours{}, earliestBoot: map[string]int64{},
		latestBoot: map[string]int64{}}
}

// offer copies line if it may be needed.
func (a *around) offer(h head, line []byte) {
	wall, _ := strconv.ParseInt(string(h[wallField]), 10, 64)
	uptime, _ := strconv.ParseInt(string(h[uptimeField]), 10, 64)
	a.noteBoot(h[bootField], wall-uptime)
	n := a.byAddr[string(h[addrField])]
	if n == nil {
		n = new(neighbours)
		a.byAddr[string(h[addrField])] = n
	}
	a.count++
	// What the collector observed is logged late, so its place says nothing.
	observed, distance := string(h[actorField]) == string(eventlog.Observed), time.Duration(wall-a.atMillis)*time.Millisecond
	switch {
	case observed || distance.Abs() <= clockSlack:
	case distance < 0:
		slot := &n.before[n.earlier%nearLines]
		slot.number, slot.text = a.count, append(slot.text[:0], line...)
		n.earlier++
		return
	case n.later == nearLines:
		return
	default:
		n.later++
	}
	a.others = append(a.others, numberedLine{a.count, slices.Clone(line)})
}

func (a *around) noteBoot(boot []byte, bootTime int64) {
	if string(boot) == a.lastBoot && bootTime == a.lastBootTime {
		return
	}
	a.lastBoot, a.lastBootTime = string(boot), bootTime
	if _, seen := a.earliestBoot[a.lastBoot]; !seen {
		a.earliestBoot[a.lastBoot], a.latestBoot[a.lastBoot] = bootTime, bootTime
	}
	a.earliestBoot[a.lastBoot], a.latestBoot[a.lastBoot] = min(a.earliestBoot[a.lastBoot],
		bootTime), max(a.latestBoot[a.lastBoot], bootTime)
}

// clockWasSteady reports whether the lines' own times, by which they were chosen, were right.
func (a *around) clockWasSteady(l *log) bool {
	for quoted, earliest := range a.earliestBoot {
		boot, _ := strconv.Unquote(quoted)
		booted, _ := l.bootTime(boot)
		if booted.Sub(time.UnixMilli(earliest)) > clockSlack ||
			time.UnixMilli(a.latestBoot[quoted]).Sub(booted) > clockSlack {
			return false
		}
	}
	return true
}

// eachLine visits the kept lines, in the order of the log.
func (a *around) eachLine(visit func(head, []byte)) {
	lines := a.others
	for _, n := range a.byAddr {
		lines = append(lines, n.before[:min(n.earlier, nearLines)]...)
	}
	slices.SortFunc(lines, func(x, y numberedLine) int { return cmp.Compare(x.number, y.number) })
	for _, line := range lines {
		h, _ := splitHead(line.text)
		visit(h, line.text)
	}
}
