package probe

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/ndp"
	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// This file writes a question as a frame, and reads an answer from one.

// questionFrame returns the frame that asks about addr from a port.
func questionFrame(from port, addr netip.Addr) ([]byte, error) {
	frame := ethernet.Frame{Source: from.HardwareAddr}
	if from.vlan != 0 {
		frame.VLAN = &ethernet.VLAN{ID: from.vlan}
	}
	fill := fillARP
	if addr.Is6() {
		fill = fillSolicitation
	}
	if err := fill(&frame, addr); err != nil {
		return nil, err
	}
	return frame.MarshalBinary()
}

// fillARP asks from 0.0.0.0, as RFC 5227 does. No neighbour learns anything from that, and Linux's proxy ARP does not answer it.
func fillARP(frame *ethernet.Frame, addr netip.Addr) error {
	request, err := arp.NewPacket(arp.OperationRequest, frame.Source, netip.IPv4Unspecified(), make(net.HardwareAddr, len(frame.Source)), addr)
	if err != nil {
		return err
	}
	frame.Destination, frame.EtherType = ethernet.Broadcast, ethernet.EtherTypeARP
	frame.Payload, err = request.MarshalBinary()
	return err
}

// fillSolicitation asks from the link-local address that goes with the port's MAC. One from :: would make a pod's own duplicate detection fail.
func fillSolicitation(frame *ethernet.Frame, addr netip.Addr) error {
	const version, hopLimit = 6 << 4, 255
	own := frame.Source
	source := netip.AddrFrom16([16]byte{0xfe, 0x80, 8: own[0] ^ 2, own[1], own[2], 0xff, 0xfe, own[3], own[4], own[5]})
	group, err := ndp.SolicitedNodeMulticast(addr)
	if err != nil {
		return err
	}
	solicitation := &ndp.NeighborSolicitation{TargetAddress: addr, Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: own}}}
	message, err := ndp.MarshalMessageChecksum(solicitation, source, group)
	header := binary.BigEndian.AppendUint16([]byte{version, 0, 0, 0}, uint16(len(message)))
	frame.Payload = slices.Concat(header, []byte{unix.IPPROTO_ICMPV6, hopLimit}, source.AsSlice(), group.AsSlice(), message)
	frame.Destination, frame.EtherType = append(net.HardwareAddr{0x33, 0x33}, group.AsSlice()[12:]...), ethernet.EtherTypeIPv6
	return err
}

// answererOf returns who says in a frame that it has addr, or "". Any bytes may come.
func answererOf(data []byte, addr netip.Addr) mac {
	var frame ethernet.Frame
	if frame.UnmarshalBinary(data) != nil {
		return ""
	}
	var sender net.HardwareAddr
	switch {
	case frame.EtherType == ethernet.EtherTypeARP:
		var p arp.Packet
		if p.UnmarshalBinary(frame.Payload) == nil && p.SenderIP == addr && (p.Operation == arp.OperationReply || p.Operation == arp.OperationRequest) {
			sender = p.SenderHardwareAddr
		}
	case frame.EtherType == ethernet.EtherTypeIPv6 && advertises(frame.Payload, addr):
		sender = frame.Source
	}
	const ethernetLength, multicastBit = 6, 1
	if len(sender) != ethernetLength || sender[0]&multicastBit != 0 || slices.Max(sender) == 0 {
		return ""
	}
	return mac(sender.String())
}

// advertises reports whether an IPv6 packet is a neighbour advertisement for addr that no router has forwarded.
func advertises(packet []byte, addr netip.Addr) bool {
	const advertisementLength = 24 // its options are of no use here
	header, err := ipv6.ParseHeader(packet)
	if err != nil || header.NextHeader != unix.IPPROTO_ICMPV6 || header.HopLimit != 255 || len(packet) < ipv6.HeaderLen+advertisementLength {
		return false
	}
	message, _ := ndp.ParseMessage(packet[ipv6.HeaderLen : ipv6.HeaderLen+advertisementLength])
	advertisement, isOne := message.(*ndp.NeighborAdvertisement)
	return isOne && advertisement.TargetAddress == addr
}

// filterFor has the kernel drop all but what may be an answer about addr in the port's VLAN, so a busy link costs the leaser nothing.
func filterFor(on port, addr netip.Addr) ([]bpf.RawInstruction, error) {
	// These are offsets in a frame: of its type, of ARP's sender, and of the last word of an advertisement's target.
	const typeAt, senderAt, targetEndAt, vlanBits, longestAnswer = 12, 28, 74, 0xfff, 256
	etherType, wordAt, bytes := ethernet.EtherTypeARP, uint32(senderAt), addr.AsSlice()
	if addr.Is6() {
		etherType, wordAt = ethernet.EtherTypeIPv6, targetEndAt
	}
	dropUnless := func(test bpf.JumpTest, value uint32) []bpf.Instruction {
		return []bpf.Instruction{bpf.JumpIf{Cond: test, Val: value, SkipTrue: 1}, bpf.RetConstant{}}
	}
	load := func(steps ...bpf.Instruction) []bpf.Instruction { return steps }
	return bpf.Assemble(slices.Concat(
		load(bpf.LoadAbsolute{Off: typeAt, Size: 2}), dropUnless(bpf.JumpEqual, uint32(etherType)),
		load(bpf.LoadAbsolute{Off: wordAt, Size: 4}), dropUnless(bpf.JumpEqual, binary.BigEndian.Uint32(bytes[len(bytes)-4:])),
		load(bpf.LoadExtension{Num: bpf.ExtType}), dropUnless(bpf.JumpNotEqual, unix.PACKET_OUTGOING),
		// With no tag present, the register is 0, which is also what a port with no VLAN wants.
		load(bpf.LoadExtension{Num: bpf.ExtVLANTagPresent}, bpf.JumpIf{Cond: bpf.JumpEqual, SkipTrue: 2},
			bpf.LoadExtension{Num: bpf.ExtVLANTag}, bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: vlanBits}),
		dropUnless(bpf.JumpEqual, uint32(on.vlan)),
		load(bpf.RetConstant{Val: longestAnswer}),
	))
}
