package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const files = `.SH FILES
.TP
.I /var/lib/cni/networks
The default data directory.
.TP
.I /etc/default/ipam\-gc
The flags of ipam\-gc.service, which ipam\-gc.timer runs once a minute.
`

var escape = strings.NewReplacer(`\`, `\e`, "-", `\-`, "\n.", "\n\\&.", "\n'", "\n\\&'").Replace

func pageName(cmd *cobra.Command) string { return strings.ReplaceAll(cmd.CommandPath(), " ", "-") }

// page renders a command as roff. cobra's own renderer drops the names of the
// flags' values, to which their descriptions refer.
func page(cmd *cobra.Command, all []*cobra.Command) string {
	var b strings.Builder
	fmt.Fprintf(&b, ".TH %s 8 \"\" ipam-local \"System Administration\"\n.nh\n.ad l\n", strings.ToUpper(pageName(cmd)))
	fmt.Fprintf(&b, ".SH NAME\n%s \\- %s\n.SH SYNOPSIS\n%s\n.SH DESCRIPTION\n", escape(pageName(cmd)), escape(cmd.Short), escape(cmd.UseLine()))
	for paragraph := range strings.SplitSeq(cmd.Long, "\n\n") {
		if strings.Contains(paragraph, "\n  ") { // a table
			fmt.Fprintf(&b, ".PP\n.nf\n%s\n.fi\n", escape(paragraph))
		} else {
			fmt.Fprintf(&b, ".PP\n%s\n", escape(paragraph))
		}
	}
	b.WriteString(".SH OPTIONS\n")
	option := func(f *pflag.Flag) {
		value, text := pflag.UnquoteUsage(f)
		name := "--" + f.Name
		if f.Shorthand != "" {
			name = "-" + f.Shorthand + ", " + name
		}
		if !slices.Contains([]string{"", "[]", "false"}, f.DefValue) {
			text += " (default " + strings.Trim(f.DefValue, "[]") + ")"
		}
		fmt.Fprintf(&b, ".TP\n\\fB%s\\fR \\fI%s\\fR\n%s\n", escape(name), strings.ToUpper(value), escape(text))
	}
	cmd.LocalFlags().VisitAll(option)
	cmd.InheritedFlags().VisitAll(option)
	fmt.Fprintf(&b, ".SH EXAMPLES\n.nf\n%s\n.fi\n%s.SH SEE ALSO\n", escape(cmd.Example), files)
	for _, other := range all {
		if other != cmd {
			fmt.Fprintf(&b, ".BR %s (8),\n", escape(pageName(other)))
		}
	}
	return b.String() + ".BR ipam\\-local (8)\n"
}
