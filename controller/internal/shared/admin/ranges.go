// Package admin is what `kubectl ipam` and the chart's hooks do about shared ranges: show them, check them, fence a node, and remove them.
package admin

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Admin is one command's view of a cluster.
type Admin struct {
	fleet remote.Fleet
	api   objects.API
}

// New takes a fleet that has its API and its namespace.
func New(fleet remote.Fleet) Admin { return Admin{fleet, objects.New(fleet.API.CoreV1().RESTClient())} }

// SharedRange is an IPAMRange's status. The fields are documented output.
type SharedRange struct {
	Name string `json:"name"`
	v1alpha1.RangeStatus
}

// Ranges returns the one of this name, or all of them if it is "". A cluster without that resource has none.
// If no monitor runs, none is ready, whatever it last wrote.
func (a Admin) Ranges(ctx context.Context, name string) (all []SharedRange, _ error) {
	objects, err := a.api.Ranges.ListIfServed(ctx)
	if err != nil {
		return nil, err
	}
	objects = slices.DeleteFunc(objects, func(r *v1alpha1.IPAMRange) bool { return name != "" && r.Name != name })
	if len(objects) == 0 && name != "" {
		return nil, fmt.Errorf("there is no IPAMRange named %q", name)
	}
	if len(objects) == 0 {
		return nil, nil
	}
	pulse := installed.PulseOf(ctx, a.fleet.API, a.fleet.Namespace)
	for _, r := range objects {
		shown := SharedRange{r.Name, r.Status}
		shown.Echoes = nil // they are only for the next monitor
		if !pulse.IsRunning {
			shown.Ready, shown.Message, shown.Conditions = false, pulse.Text+", so these counts are stale", nil
		}
		all = append(all, shown)
	}
	return all, nil
}

// RangesTable has a row for each range, or for each of its zones. A column that most clusters have no use for is left out while it is empty.
func RangesTable(all []SharedRange) string {
	var rows [][]string
	for _, r := range all {
		zones, message := r.Zones, r.Message
		if len(zones) == 0 {
			zones = []v1alpha1.Zone{{Counts: r.Counts}}
		}
		for _, z := range zones {
			row := []string{r.Name, z.Name, z.Capacity}
			for _, count := range []int{z.Used, z.Spare, z.Cooling, z.SetAside, z.Stranded, z.Occupied, z.StoppedVMs} {
				row = append(row, strconv.Itoa(count))
			}
			rows, message = append(rows, append(row, z.Free, message)), ""
		}
	}
	header := []string{"SHARED RANGE", "ZONE", "CAPACITY", "USED", "SPARE", "COOLING", "SET ASIDE", "STRANDED", "OCCUPIED", "STOPPED VMS", "FREE", "MESSAGE"}
	for _, optional := range []string{"ZONE", "OCCUPIED", "STOPPED VMS"} {
		at := slices.Index(header, optional)
		if slices.ContainsFunc(rows, func(row []string) bool { return row[at] != "" && row[at] != "0" }) {
			continue
		}
		header = slices.Delete(header, at, at+1)
		for i := range rows {
			rows[i] = slices.Delete(rows[i], at, at+1)
		}
	}
	return table.Render(header, rows)
}
