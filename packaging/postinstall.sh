#!/bin/sh
# Says which plugin the runtime runs, and what to do if it looks in another directory.
/usr/bin/ipam-gc plugin status --timeout 3s || true
