version: "2"
run:
  build-tags: [e2e, release]
  timeout: 20m
linters:
  default: standard
  enable: [copyloopvar, durationcheck, errorlint, makezero, misspell, nilnesserr, nolintlint, unconvert, usestdlibvars, wastedassign]
  settings:
    errcheck:
      exclude-functions:
        - golang.org/x/sys/unix.Close
    staticcheck:
      dot-import-whitelist: [github.com/ipamlocal/ipam-local/testbed]
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt]
