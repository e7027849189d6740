package cri

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

const (
	advice = "start it, or name the right one with --runtime-endpoint, " +
		"or pass --no-runtime to use the kernel's evidence alone"
	// maxCrictlConfig is a thousand times the usual size.
	maxCrictlConfig = 1 << 20
)

// socketPath is the path of a runtime's unix socket.
type socketPath string

// parseEndpoint accepts a unix:// URL or a bare path.
func parseEndpoint(endpoint string) (socketPath, error) {
	path := strings.TrimSpace(endpoint)
	if rest, ok := strings.CutPrefix(path, "unix:"); ok {
		path = strings.TrimPrefix(rest, "//")
	}
	if path == "" || strings.Contains(path, "://") {
		return "", fmt.Errorf("%q is not a unix socket, such as unix:///run/containerd/containerd.sock", endpoint)
	}
	return socketPath(path), nil
}

// search says where to look for runtimes. The first source that names any wins.
type search struct {
	Named []socketPath
	// Environment is the value of CONTAINER_RUNTIME_ENDPOINT.
	Environment string
	// ConfigFile is crictl's.
	ConfigFile string
	Usual      []socketPath
}

// asCrictl searches as crictl does, unless sockets are named.
func asCrictl(named []socketPath) search {
	s := search{
		Named: named, Environment: os.Getenv("CONTAINER_RUNTIME_ENDPOINT"),
		ConfigFile: cmp.Or(os.Getenv("CRI_CONFIG_FILE"), "/etc/crictl.yaml"),
	}
	for _, path := range platform.Sockets() {
		s.Usual = append(s.Usual, socketPath(path))
	}
	return s
}

// sockets also says whether they are guesses, which need not all speak CRI.
func (s search) sockets() (sockets []socketPath, guessed bool, err error) {
	if len(s.Named) > 0 {
		return s.Named, false, nil
	}
	source, endpoint := "CONTAINER_RUNTIME_ENDPOINT", s.Environment
	if endpoint == "" {
		source = s.ConfigFile
		if endpoint, err = configuredEndpoint(s.ConfigFile); err != nil {
			return nil, false, err
		}
	}
	if endpoint != "" {
		socket, err := parseEndpoint(endpoint)
		if err != nil {
			return nil, false, fmt.Errorf("%s: %w", source, err)
		}
		return []socketPath{socket}, false, nil
	}

	// A socket that we may not even look at is kept, so that its error is seen.
	sockets = slices.DeleteFunc(slices.Clone(s.Usual), func(socket socketPath) bool {
		_, err := os.Stat(string(socket))
		return errors.Is(err, fs.ErrNotExist)
	})
	if len(sockets) == 0 {
		return nil, true, fmt.Errorf("found no container runtime in CONTAINER_RUNTIME_ENDPOINT, "+
			"in %s or at the usual sockets; %s", s.ConfigFile, advice)
	}
	return sockets, true, nil
}

func configuredEndpoint(path string) (string, error) {
	data, err := textfile.Read(path, maxCrictlConfig)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	var config struct {
		Endpoint string `yaml:"runtime-endpoint"`
	}
	if err := yaml.Unmarshal(data, &config); err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return config.Endpoint, nil
}
