package main

// growStack makes Go enlarge the stack once, while it is nearly empty. Otherwise Go copies it several
// times in a call, and each time reads tables that are not yet in memory. That costs 2.5% of an ADD and a DEL.
func growStack() { largeFrame(-1) }

//go:noinline
func largeFrame(at int) byte {
	if at < 0 {
		return 0 // the frame has been reserved, and none of its pages touched
	}
	var frame [20 << 10]byte
	frame[at/2]++
	return frame[at]
}
