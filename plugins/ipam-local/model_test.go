package main_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// realNode is a model with the real binaries, main plugins and kernel, so it assumes nothing about
// them. It has two isolated networks on one subnet, and asks the kernel who has which address.
type realNode struct {
	t        *testing.T
	rng      *rand.Rand
	networks [2]Network
	pods     map[string]*realPod
	backup   string
	// hostHas is an address of the subnet that the host took while no pod had it.
	hostHas string
	log     []string
	counts  map[string]int
}

type realPod struct {
	ns      *NetNS
	network int
	name    string
	// addrs reads its interface, even once its pin has gone. end lets its netns die.
	addrs func() []string
	end   func()
}

func (m *realNode) note(format string, args ...any) {
	m.log = append(m.log, fmt.Sprintf(format, args...))
}

func (m *realNode) pick() (string, *realPod) {
	if len(m.pods) == 0 {
		return "", nil
	}
	id := slices.Sorted(maps.Keys(m.pods))[m.rng.IntN(len(m.pods))]
	return id, m.pods[id]
}

func (m *realNode) damage() {
	n := &m.networks[m.rng.IntN(2)]
	scripts := []string{
		`rm -f $0/$1/10.0.0.$3`, `rm -f $0/$1/10.0.0.$3`, `rm -f $0/$1/10.*`, `rm -rf $0/$1`, `rm -rf $0/.ipam-local/$1/records`,
		`rm -rf $0/.ipam-local`, `rm -rf $0`, `rm -rf $2; cp -a $0 $2`, `rm -rf $2; cp -a $0 $2`, `cp -a $2/. $0`, `rm -rf $0; cp -a $2 $0`,
	}
	if i := m.rng.IntN(len(scripts) + 1); i < len(scripts) {
		last := fmt.Sprint(2 + m.rng.IntN(5))
		m.note("%s, on %s and .%s", scripts[i], n.Name, last)
		_ = exec.Command("sh", "-c", scripts[i], n.DataDir, n.Name, m.backup, last).Run() // there may be nothing to copy
	} else {
		n.Name = fmt.Sprint(n.Name[:len(n.Name)-1], m.rng.IntN(3))
		m.note("renamed to %s", n.Name)
	}
}

func (m *realNode) add() {
	p := &realPod{ns: NewNetNS(m.t), network: m.rng.IntN(4) / 3, name: fmt.Sprint("web", m.rng.IntN(6))}
	id := fmt.Sprint("sandbox", len(m.log))
	call := m.networks[p.network].Call(Add, p.name, p.ns)
	if call.ID = ID(id); m.rng.IntN(5) == 0 {
		call = asking(call, fmt.Sprint("10.0.0.", 2+m.rng.IntN(5)))
	}
	var out Outcome
	if at := m.rng.IntN(120); at < 60 {
		out = Trace(m.t, call.Command(), m.networks[0].DataDir, func(s Step) Fault {
			if s.N == at {
				m.damage()
				m.counts["damaged during an ADD"]++
			}
			return Fault{}
		})
	} else {
		out = Run(m.t, call.Command())
	}
	p.addrs, p.end = p.ns.Watch()
	m.note("ADD of %s as %s on network %d: %v", id, p.name, p.network, p.addrs())
	if m.pods[id] = p; out.Status != 0 {
		m.counts["refused"]++
		m.finish(id)
	} else {
		m.counts["granted"]++
	}
}

func (m *realNode) finish(id string) {
	m.pods[id].end()
	delete(m.pods, id)
}

// del has an empty CNI_NETNS, so it leaves the interface and its address.
func (m *realNode) del(id string, p *realPod) {
	call := m.networks[p.network].Call(Del, p.name, nil)
	call.ID = ID(id)
	cmd := call.Command()
	cmd.Env = append(cmd.Env, "CNI_NETNS=")
	Equal(m.t, "status of DEL", Run(m.t, cmd).Status, 0)
}

func (m *realNode) step() {
	id, p := m.pick()
	switch what := m.rng.IntN(20); {
	case what < 9 || p == nil:
		m.add()
	case what < 12:
		m.damage()
	case what < 14:
		m.note("%s ends, with a DEL", id)
		m.finish(id)
		m.del(id, p)
	case what < 16:
		m.note("%s ends, with no DEL", id)
		m.finish(id)
	case what == 16:
		m.note("%s lingers after its DEL", id)
		p.ns.TryUnpin()
		m.del(id, p)
	case what == 17:
		m.note("%s loses its pin", id)
		p.ns.TryUnpin()
	case what == 18:
		m.note("the collector runs")
		Run(m.t, m.networks[0].Collector("--no-runtime"))
	default:
		if addr := fmt.Sprint("10.0.0.", 2+m.rng.IntN(5)); m.hostHas == "" && m.users(addr) == [2]int{} {
			m.note("the host takes %s", addr)
			m.hostHas = addr
			HostInterface(m.t, "model0", addr+"/32")
		}
	}
}

// users counts the sandboxes on each network that have addr.
func (m *realNode) users(addr string) (counts [2]int) {
	for _, p := range m.pods {
		if slices.Contains(p.addrs(), addr) {
			counts[p.network]++
		}
	}
	return counts
}

func (m *realNode) check() {
	m.counts["operations"]++
	for addr := range strings.FieldsSeq(allSmall) {
		if users := m.users(addr); max(users[0], users[1]) > 1 || (addr == m.hostHas && users != [2]int{}) {
			m.t.Fatalf("%s is twice on one link, after:\n%s", addr, strings.Join(m.log, "\n"))
		}
	}
}

func TestModelOnTheRealKernel(t *testing.T) {
	HostInterface(t, "parent2")
	layouts := [][2]string{
		{`"type":"bridge","bridge":"model1"`, `"type":"bridge","bridge":"model2"`},
		{`"type":"macvlan","master":"` + MacvlanParent() + `"`, `"type":"macvlan","master":"parent2"`},
		{`"type":"ptp"`, `"type":"bridge","bridge":"model2"`},
	}
	counts := map[string]int{}
	for seed := range Scale(9) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			dir := t.TempDir()
			m := &realNode{t: t, rng: rand.New(rand.NewPCG(uint64(seed), 16)), pods: map[string]*realPod{}, backup: dir + "/backup", counts: counts}
			for i, top := range layouts[seed%len(layouts)] {
				main := Binary(strings.Split(top, `"`)[3])
				m.networks[i] = Network{Binary: main, Name: fmt.Sprint("net", i, "-0"), Version: "1.0.0", DataDir: dir + "/data", Top: top, IPAM: small + noCool}
			}
			if seed%2 == 1 { // so that pods get their own cooling addresses back
				m.networks[0].IPAM = small + `,"cooldownPolicy":"bestEffort"`
			}
			for range 50 {
				m.step()
				m.check()
			}
			for id := range m.pods {
				m.finish(id)
			}
			Must(t, os.RemoveAll(dir))
		})
	}
	t.Log(counts)
	Equal(t, "the model did its work", min(counts["granted"], counts["refused"], counts["damaged during an ADD"]) > 10, true)
}
