// Package release says which release a binary is.
package release

// Version is set by the Makefile, at link time.
var Version = "devel"
