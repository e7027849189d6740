package netconf

import (
	"errors"
	"io/fs"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// MaxResolvConf is the size limit of the resolvConf file.
const MaxResolvConf = 1 << 20

// DNS reads the file that resolvConf names, if it names one.
func (c *Config) DNS() (types.DNS, error) {
	if c.ResolvConf == "" {
		return types.DNS{}, nil
	}
	data, err := textfile.Read(c.ResolvConf, MaxResolvConf)
	if err != nil {
		return types.DNS{}, refuse("ipam.resolvConf", clipError(err), "see ipam.resolvConf")
	}
	return parseResolvConf(string(data)), nil
}

func parseResolvConf(text string) types.DNS {
	var dns types.DNS
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch keyword, values := words[0], words[1:]; keyword {
		case "nameserver":
			dns.Nameservers = append(dns.Nameservers, values[0])
		case "domain":
			dns.Domain = values[0]
		case "search":
			dns.Search = append(dns.Search, values...)
		case "options":
			dns.Options = append(dns.Options, values...)
		}
	}
	return dns
}

// clipError shortens the path in an error, and keeps the cause at its end.
func clipError(err error) string {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return e.Op + " " + clip(e.Path) + ": " + e.Err.Error()
	}
	return err.Error()
}
