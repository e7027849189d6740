// Package release says which release a binary is.
package release

// Version is set by the Makefile, at link time. It is never below 1.0.0, because Nomad
// reads it from the plugin's banner and refuses a host-local older than 0.4.0.
var Version = "1.0.0+devel"
