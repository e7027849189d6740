package cri

import (
	"strings"
	"testing"
)

func FuzzEndpoint(f *testing.F) {
	for _, seed := range []string{"unix:///run/a.sock", " /run/a.sock\r", "unix:", "tcp://127.0.0.1:1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		socket, err := parseEndpoint(text)
		if err == nil && (socket == "" || !strings.Contains(text, string(socket)) || strings.Contains(string(socket), "://")) {
			t.Fatalf("%q gives %q", text, socket)
		}
	})
}
