package monitor

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	corev1 "k8s.io/api/core/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// pollTimeout is how long an agent may take, from the dial to the last byte.
const pollTimeout = 5 * time.Second

// Agent is where a node's listens. The address comes from the API server. A dead node's pod keeps it, though another machine may have it by now.
type Agent struct{ Node, Pod, Address string }

// AgentOf returns the zero Agent for a pod that cannot be asked.
func AgentOf(pod *corev1.Pod) Agent {
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == installed.AgentPort && pod.Status.PodIP != "" {
				return Agent{pod.Spec.NodeName, pod.Name, net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(int(port.ContainerPort)))}
			}
		}
	}
	return Agent{}
}

// Answer is the outcome of one poll.
type Answer struct {
	Agent v1alpha1.AgentState
	Pod   string
	// State is set if the agent is Answering, and Why if it is not.
	State nodestate.State
	Why   string
}

// Poller asks one node's agent, for one caller at a time. It keeps its connection, since new ones would fill
// conntrack tables. For 5,000 connections an http.Client took 104 MiB, and this takes 15.
type Poller struct {
	conn   net.Conn
	agent  Agent
	digest [sha256.Size]byte
	state  nodestate.State
}

// Close ends the connection. The next poll makes another.
func (p *Poller) Close() {
	if p.conn != nil {
		p.conn.Close()
		p.conn = nil
	}
}

// Poll never fails: the answer says what went wrong.
func (p *Poller) Poll(ctx context.Context, agent Agent) Answer {
	if agent != p.agent {
		p.Close()
	}
	p.agent = agent
	if agent == (Agent{}) {
		return Answer{Agent: v1alpha1.Absent, Why: "the node has no running agent"}
	}
	failed := func(kind v1alpha1.AgentState, why string) Answer {
		p.Close()
		return Answer{Agent: kind, Pod: agent.Pod, Why: why}
	}
	wasOpen := p.conn != nil
	status, body, err := p.get(ctx, nodestate.Path, nodestate.MaxSize)
	if err != nil && wasOpen && !errors.Is(err, os.ErrDeadlineExceeded) { // the agent may have closed it meanwhile
		p.Close()
		status, body, err = p.get(ctx, nodestate.Path, nodestate.MaxSize)
	}
	switch _, isNetwork := errors.AsType[*net.OpError](err); {
	case isNetwork, errors.Is(err, io.ErrUnexpectedEOF):
		return failed(v1alpha1.Silent, "its agent does not answer at "+agent.Address)
	case status == http.StatusServiceUnavailable:
		return failed(v1alpha1.Silent, "its agent has yet to finish a run; see its log")
	case len(body) > nodestate.MaxSize:
		return failed(v1alpha1.Garbled, "its agent's answer is too large")
	case err != nil || status != http.StatusOK:
		return failed(v1alpha1.Garbled, "what listens at "+agent.Address+" does not answer as an agent does")
	}
	if digest := sha256.Sum256(body); digest != p.digest {
		var state nodestate.State
		if json.Unmarshal(body, &state) != nil || state.Mode == "" ||
			state.Supply != nodestate.Worse(state.Supply, "") {
			return failed(v1alpha1.Garbled, "its agent's answer cannot be read")
		}
		p.digest, p.state = digest, state.Clipped()
	}
	if other := p.state.Node; other != "" && other != agent.Node { // an agent of release 1.1 names none
		return failed(v1alpha1.Silent, "its agent does not answer at "+agent.Address+", which is now the address of node "+other)
	}
	return Answer{Agent: v1alpha1.Answering, Pod: agent.Pod, State: p.state}
}

func (p *Poller) get(ctx context.Context, path string, limit int) (status int, body []byte, err error) {
	deadline := time.Now().Add(pollTimeout)
	if p.conn == nil {
		if p.conn, err = (&net.Dialer{Deadline: deadline}).DialContext(ctx, "tcp", p.agent.Address); err != nil {
			return 0, nil, err
		}
	}
	_ = p.conn.SetDeadline(deadline) // the write tells
	const request = "GET %s HTTP/1.1\r\nHost: %s\r\n\r\n"
	if _, err := fmt.Fprintf(p.conn, request, path, p.agent.Address); err != nil {
		return 0, nil, err
	}
	const mostHeader = 16 << 10
	limited := io.LimitReader(p.conn, int64(limit)+mostHeader)
	response, err := http.ReadResponse(bufio.NewReaderSize(limited, 1<<10), nil)
	if err != nil {
		return 0, nil, err
	}
	// Closing the body would read all of it.
	body, err = io.ReadAll(io.LimitReader(response.Body, int64(limit)+1))
	if err != nil || response.Close || len(body) > limit {
		p.Close()
	}
	return response.StatusCode, body, err
}
