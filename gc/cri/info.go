package cri

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strings"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// infoTimeout is short because the answer is optional, and a runtime that hangs is
// about to be waited for again.
const infoTimeout = 3 * time.Second

// Info is what a runtime says of its CNI set-up. Only containerd says more than its
// name.
type Info struct {
	// Name is empty if no runtime answered.
	Name, Version string
	BinDirs       []string
	ConfDir       string
	// Configs are the network configs that it has loaded.
	Configs [][]byte
	// CNIVersions has, by the name of each of those networks, the version of the spec at which it calls the plugins.
	CNIVersions map[string]string
	// Complaint is why it calls its network not ready, or "".
	Complaint string
}

// Info asks the first runtime that answers.
func (r *Runtimes) Info(ctx context.Context) (info Info) {
	sockets, _, _ := r.search.sockets()
	for _, socket := range sockets {
		_, _ = socket.call(ctx, min(r.timeout, infoTimeout), func(ctx context.Context, client service) error {
			version, err := client.Version(ctx, &runtimeapi.VersionRequest{})
			if err != nil {
				return err
			}
			reply, err := client.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
			info = parseInfo(reply.GetInfo()["cniconfig"])
			info.Name, info.Version = version.GetRuntimeName(), version.GetRuntimeVersion()
			for _, c := range reply.GetStatus().GetConditions() {
				if c.GetType() == runtimeapi.NetworkReady && !c.GetStatus() {
					// containerd's condition says only that there is no config. Why is in its last try to load one.
					loading := strings.Trim(strings.TrimPrefix(reply.GetInfo()["lastCNILoadStatus"], "OK"), `"`)
					why := cmp.Or(c.GetMessage(), c.GetReason(), "not ready")
					info.Complaint = strings.TrimSuffix(why+"; "+loading, "; ")
				}
			}
			return err
		})
		if info.Name != "" {
			break
		}
	}
	return info
}

func parseInfo(text string) Info {
	var loaded struct {
		PluginDirs    []string
		PluginConfDir string
		Networks      []struct {
			Config struct{ Name, CNIVersion, Source string }
		}
	}
	if json.Unmarshal([]byte(text), &loaded) != nil {
		return Info{}
	}
	info := Info{BinDirs: loaded.PluginDirs, ConfDir: loaded.PluginConfDir, CNIVersions: map[string]string{}}
	for _, network := range loaded.Networks {
		info.Configs = append(info.Configs, []byte(network.Config.Source))
		info.CNIVersions[network.Config.Name] = network.Config.CNIVersion
	}
	return info
}

// Absent reports whether this host has no CRI runtime at all. One that is named, or
// whose socket is stale or does not answer, is not absent.
func (r *Runtimes) Absent(ctx context.Context) bool {
	sockets, guessed, _ := r.search.sockets()
	for _, socket := range sockets {
		if !guessed {
			break
		}
		_, err := socket.call(ctx, min(r.timeout, infoTimeout), func(ctx context.Context, client service) error {
			_, err := client.ListPodSandbox(ctx, onlySandbox("none"))
			return err
		})
		if !errors.Is(err, errNoCRI) {
			return false
		}
	}
	return guessed
}
