package check

import (
	"go.yaml.in/yaml/v3"

	"github.com/ipamlocal/ipam-local/internal/textfile"
)

const (
	// kubeletConfig is where kubeadm and most others put it.
	kubeletConfig  = "/var/lib/kubelet/config.yaml"
	defaultMaxPods = 110
)

// ReadMaxPods returns kubelet's limit on pods, or 0 if its config is not in the usual place.
func ReadMaxPods() int {
	config := struct {
		MaxPods int `yaml:"maxPods"`
	}{defaultMaxPods}
	data, err := textfile.Read(kubeletConfig, 1<<20)
	if err != nil || yaml.Unmarshal(data, &config) != nil {
		return 0
	}
	return config.MaxPods
}
