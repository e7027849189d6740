// Command image packs static binaries into an image for several architectures, with no
// container engine. The same binaries always give the same bytes. It is a module of its
// own, so that programs which import ipam-local do not depend on a registry client.
//
//	image -name NAME:TAG -out FILE [-push] [-user UID] DIR BINARY...
//
// DIR has a directory for each architecture. The first binary is the entry point. It prints the image's digest.
package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const binDir = "usr/bin/"

func main() {
	reference, out := flag.String("name", "", "the image's full name"), flag.String("out", "", "the archive to write")
	push := flag.Bool("push", false, "also push it, with the credentials of docker login")
	user := flag.String("user", "0", "who runs it")
	flag.Parse()
	if flag.NArg() < 2 || *out == "" {
		flag.Usage()
		os.Exit(2)
	}
	index, err := buildIndex(flag.Arg(0), flag.Args()[1:], *user)
	if err == nil {
		err = writeArchive(index, *reference, *out)
	}
	if err == nil && *push {
		err = pushIndex(index, *reference)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
	digest, _ := index.Digest() // the archive has it
	fmt.Println(digest)
}

func buildIndex(dir string, binaries []string, user string) (v1.ImageIndex, error) {
	arches, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var index v1.ImageIndex = empty.Index
	for _, arch := range arches {
		image, err := buildImage(filepath.Join(dir, arch.Name()), binaries, user)
		if err != nil {
			return nil, err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image,
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch.Name()}}})
	}
	return index, nil
}

func buildImage(archDir string, binaries []string, user string) (v1.Image, error) {
	var files bytes.Buffer
	w := tar.NewWriter(&files)
	err := errors.Join(w.WriteHeader(&tar.Header{Name: "usr/", Mode: 0o755}),
		w.WriteHeader(&tar.Header{Name: binDir, Mode: 0o755}))
	for _, binary := range binaries {
		err = errors.Join(err, addFile(w, filepath.Join(archDir, binary), binDir+binary, 0o755))
	}
	if err := errors.Join(err, w.Close()); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1),
		types.OCIConfigJSON), &v1.ConfigFile{
		OS: "linux", Architecture: filepath.Base(archDir), RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/" + binDir + binaries[0]}, Env: []string{"PATH=/usr/bin"}, User: user},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

// addFile leaves out the file's time and owner, which differ from build to build.
func addFile(w *tar.Writer, path, name string, mode int64) error {
	data, err := os.ReadFile(path)
	if err == nil {
		err = w.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(data))})
	}
	if err == nil {
		_, err = w.Write(data)
	}
	return err
}

// writeArchive writes an OCI layout as a tar file, which `ctr images import` takes.
func writeArchive(index v1.ImageIndex, reference, out string) error {
	dir, err := os.MkdirTemp("", "image")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	// kubelet finds an imported image by its digest only if it has that name too.
	for _, name := range []string{reference,
		reference[:strings.LastIndexByte(reference, ':')] + "@" + digest.String()} {
		names := map[string]string{"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
		if err := path.AppendIndex(index, layout.WithAnnotations(names)); err != nil {
			return err
		}
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	err = filepath.WalkDir(dir, func(file string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return addFile(w, file, strings.TrimPrefix(file, dir+"/"), 0o644)
	})
	if err := errors.Join(err, w.Close()); err != nil {
		return err
	}
	return os.WriteFile(out, archive.Bytes(), 0o644)
}

func pushIndex(index v1.ImageIndex, reference string) error {
	// The library's default would turn a name with no host into one on Docker Hub.
	tag, err := name.NewTag(reference, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("PUSH must start with a registry's host, as in registry.example/team: %w", err)
	}
	return remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain))
}
