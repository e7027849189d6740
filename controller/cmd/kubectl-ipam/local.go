package main

import (
	"context"
	"encoding/json"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/rollout"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/progress"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file has the commands that run nothing on a node.

// historyFrom needs no cluster.
func (o *options) historyFrom(cmd *cobra.Command, argument string) error {
	value := func(name string) *string {
		if !cmd.Flags().Changed(name) {
			return nil
		}
		return new(cmd.Flags().Lookup(name).Value.String())
	}
	query, err := holdings.ParseQuery(argument, value("at"), value("since"), time.Now())
	if err != nil {
		return err
	}
	networks, _ := cmd.Flags().GetStringSlice("network") // every command has it
	listing := &holdings.Listing{
		JSON: o.output == "json", WithNodes: true, Style: table.StyleOf(o.stdout), Zone: time.Local,
	}
	saved := holdings.Saved{Query: query, File: o.from, Nodes: o.fleet.Nodes, Networks: networks}
	err = saved.Answer(cmd.Context(), listing)
	if err == nil {
		err = listing.Write(o.stdout)
	}
	if err != nil {
		return o.fail(err)
	}
	return nil
}

func (o *options) waitCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "wait",
		Short: "Wait until every live node has the mode and plugin that the chart asks for",
		Args:  cobra.NoArgs,
		Long: `Wait until every live node reports the mode and plugin that the chart asks for, and name the nodes
that do not. A dead node is named, and fails nothing. --timeout is for the whole wait, and is 10m
unless it is given.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := o.checkFlags(); err != nil {
				return err
			}
			if !cmd.Flags().Changed("timeout") {
				o.fleet.Timeout = 10 * time.Minute
			}
			ok, err := o.wait(cmd.Context())
			if err != nil {
				return o.fail(err)
			}
			if !ok {
				return errFailed
			}
			return nil
		},
	}
}

func (o *options) wait(ctx context.Context) (ok bool, _ error) {
	if err := o.connect(); err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, o.fleet.Timeout)
	defer cancel()
	line := progress.Anywhere(o.stderr, "waiting for the nodes")
	agents := rollout.Fleet{API: o.fleet.API, Namespace: o.fleet.Namespace, Nodes: o.fleet.Nodes, Selector: o.fleet.Selector}
	nodes, err := agents.Wait(ctx, line.Counting("waiting for the nodes"))
	line.Stop()
	if err != nil {
		return false, err
	}
	text, ok := rollout.Report(nodes)
	if o.output == "json" {
		encoded, _ := json.MarshalIndent(map[string][]rollout.Node{"nodes": nodes}, "", "  ") // it has only text
		text = string(encoded) + "\n"
	}
	_, err = io.WriteString(o.stdout, o.forThisCluster(text))
	return ok, err
}
