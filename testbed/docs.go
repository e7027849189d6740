package testbed

import (
	"os"
	"path/filepath"
	"regexp"
)

// CodeBlocks returns the fenced blocks of one language in a page of the docs.
func CodeBlocks(t T, page, language string) []string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(Root(), page))
	Must(t, err)
	var blocks []string
	for _, match := range regexp.MustCompile("(?ms)^```"+language+"\n(.*?)^```$").FindAllSubmatch(text, -1) {
		blocks = append(blocks, string(match[1]))
	}
	if len(blocks) == 0 {
		t.Fatal(page, " has no ", language, " block")
	}
	return blocks
}
