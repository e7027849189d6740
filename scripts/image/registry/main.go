// Command registry is an OCI registry in memory on 127.0.0.1:5000, to which the end-to-end tests push a release.
package main

import (
	"log"
	"net/http"

	"github.com/google/go-containerregistry/pkg/registry"
)

func main() { log.Fatal(http.ListenAndServe("127.0.0.1:5000", registry.New())) }
