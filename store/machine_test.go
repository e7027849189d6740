package store

import "testing"

func TestWhichMachinesAreOne(t *testing.T) {
	for _, row := range []struct {
		a, b                      Machine
		onOwnDisk, onANetworkDisk bool
	}{
		{Machine{"1", "a"}, Machine{"1", "a"}, true, true},
		{Machine{"1", "a"}, Machine{"1", "renamed"}, true, false},
		{Machine{"1", "a"}, Machine{"new ID", "a"}, true, false},
		{Machine{"1", "a"}, Machine{"2", "b"}, false, false},
		{Machine{"", "a"}, Machine{"", "b"}, false, false},
		{Machine{"", "a"}, Machine{"", "a"}, true, true},
	} {
		if own, network := row.a.Is(row.b, false), row.a.Is(row.b, true); own != row.onOwnDisk || network != row.onANetworkDisk {
			t.Errorf("%+v: got %t and %t", row, own, network)
		}
	}
}
