package main

import (
	"bytes"
	"errors"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func build(t *testing.T) v1.ImageIndex {
	dir := t.TempDir()
	for _, arch := range []string{"amd64", "arm64"} {
		must(t, errors.Join(os.Mkdir(filepath.Join(dir, arch), 0o755), os.WriteFile(filepath.Join(dir, arch, "tool"), []byte(arch), 0o600)))
	}
	index, err := buildIndex(dir, []string{"tool"}, "0")
	must(t, err)
	return index
}

func TestSameBinariesGiveTheSameArchive(t *testing.T) {
	archive := func() []byte {
		path := filepath.Join(t.TempDir(), "image.tar")
		must(t, writeArchive(build(t), "localhost/tool:1", path))
		data, err := os.ReadFile(path)
		must(t, err)
		return data
	}
	if first := archive(); len(first) == 0 || !bytes.Equal(first, archive()) {
		t.Fatal("the archives differ")
	}
}

func TestPush(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	reference := strings.TrimPrefix(server.URL, "http://") + "/team/tool:1"
	must(t, pushIndex(build(t), reference))
	tag, err := name.NewTag(reference)
	must(t, err)
	pulled, err := remote.Index(tag)
	must(t, err)
	must(t, validate.Index(pulled))
	if manifest, err := pulled.IndexManifest(); err != nil || len(manifest.Manifests) != 2 || manifest.Manifests[1].Platform.Architecture != "arm64" {
		t.Fatal(manifest, err)
	}
}
