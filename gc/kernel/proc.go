package kernel

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// pin is a netns that is mounted on a path.
type pin struct {
	inode uint64
	path  string
}

// readPins reads the mount table of the process whose /proc directory is given.
func readPins(process string) ([]pin, error) {
	table, err := os.ReadFile(process + "/mountinfo")
	return parsePins(string(table)), err
}

func parsePins(mountinfo string) []pin {
	var pins []pin
	for line := range strings.Lines(mountinfo) {
		if !strings.Contains(line, " - nsfs ") {
			continue
		}
		if f := strings.Split(line, " "); len(f) > 4 && strings.HasPrefix(f[3], "net:[") {
			pins = append(pins, pin{bracketed(f[3]), unescapeOctal(f[4])})
		}
	}
	return pins
}

// unescapeOctal undoes the kernel's \040 for a space, and the like.
func unescapeOctal(s string) string {
	var b strings.Builder
	for i := 0; i < len(s); i++ {
		if s[i] == '\\' && i+3 < len(s) {
			if c, err := strconv.ParseUint(s[i+1:i+4], 8, 8); err == nil {
				b.WriteByte(byte(c))
				i += 3
				continue
			}
		}
		b.WriteByte(s[i])
	}
	return b.String()
}

// listNumbers returns the PIDs, thread IDs or descriptors in a /proc directory.
func listNumbers(path string) ([]string, error) {
	d, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer d.Close()
	names, err := d.Readdirnames(-1)
	return slices.DeleteFunc(names, func(name string) bool { return name[0] < '0' || name[0] > '9' }), err
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
