package agent

import (
	"context"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"
)

func TestStalledClientsNeitherFillMemoryNorBlockAScrape(t *testing.T) {
	listener, err := net.Listen("unix", t.TempDir()+"/agent")
	if err != nil {
		t.Fatal(err)
	}
	server := new(Agent).server()
	go func() { _ = server.Serve(listener) }() // Close ends it
	defer server.Close()
	dial := func() (net.Conn, error) { return net.Dial("unix", listener.Addr().String()) }
	stall := func(count int, request string) {
		text := []byte(request)
		for range count {
			conn, err := dial()
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { conn.Close() })
			go func() { _, _ = conn.Write(text) }() // the server may hang up first
		}
	}
	stall(500, "GET /metrics HTTP/1.1\r\nHost: a\r\nLong: "+strings.Repeat("x", 900<<10))
	stall(500, "GET /metrics HTTP/1.1\r\nHost: a\r\nShort: x")
	stall(8, "GET /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: 10\r\n\r\n")

	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return dial() },
	}}
	reply, err := client.Get("http://agent/metrics")
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	if body, _ := io.ReadAll(reply.Body); !strings.Contains(string(body), "ipam_gc_agent_info") {
		t.Errorf("got %s: %s, want the metrics", reply.Status, body)
	}
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	if got := memory.HeapAlloc >> 20; got > 32 {
		t.Errorf("the heap has %d MiB, want at most 32", got)
	}
}
