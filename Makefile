PREFIX      ?= /usr/local
CNI_BIN_DIR ?= /opt/cni/bin
# The file VERSION is the one place that has the version. Only `make release` leaves the commit off it.
RELEASE     := $(shell cat VERSION)
VERSION     ?= $(RELEASE)+g$(shell git rev-parse --short HEAD 2>/dev/null || echo 0)

# An image's tag cannot have a plus sign.
IMAGE_TAG   ?= $(subst +,_,$(VERSION:v%=%))
ARCHES      ?= amd64 arm64
MODULES     := . controller scripts/image

export CGO_ENABLED = 0
# The linker strips debug information from every binary, so the compiler need not make it.
export GOFLAGS := $(GOFLAGS) -trimpath -buildvcs=false -gcflags=all=-dwarf=false

TOOLS    := $(CURDIR)/.tools
SHARE    := .tools/share
NFPM     := $(TOOLS)/nfpm
LINTER   := $(TOOLS)/golangci-lint
TEST     := "$(CURDIR)/scripts/no-skips.sh"
GO_BUILD  = go build -ldflags '-s -w -X github.com/ipamlocal/ipam-local/internal/release.Version=$(VERSION)'
GO_BUILD_CONTROLLER = go build -C controller -ldflags '-s -w -X main.version=$(VERSION)'
INSTALL   = DESTDIR='$(DESTDIR)' PREFIX='$(PREFIX)' CNI_BIN_DIR='$(CNI_BIN_DIR)' BIN=bin

.DEFAULT_GOAL := build
.PHONY: help build controller demo test race e2e release-check lint bench bench-controller soak fuzz mutants install uninstall dist image image-tag generate manifests release cluster clean

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-17s %s\n", $$1, $$2 }' Makefile

build: ## Build bin/ipam-local and bin/ipam-gc, with man pages and completions
	$(GO_BUILD) -o bin/ ./plugins/ipam-local ./gc/cmd/ipam-gc
	@mkdir -p $(SHARE)
	@cp packaging/ipam-* deploy/chart/alerts.yaml $(SHARE)/
	@SOURCE_DATE_EPOCH=$${SOURCE_DATE_EPOCH:-$$(git log -1 --format=%ct 2>/dev/null)} GOARCH= go run ./gc/internal/manpages $(SHARE)

controller: ## Build bin/ipam-controller, bin/ipam-monitor, bin/ipam-leaser and bin/kubectl-ipam
	$(GO_BUILD_CONTROLLER) -o ../bin/ ./cmd/...

image: ## Build the agent's and the controller's images into dist/; PUSH=REPOSITORY also pushes them
	IMAGE_TAG='$(IMAGE_TAG)' ARCHES='$(ARCHES)' PUSH='$(PUSH)' OUT='$(or $(OUT),dist)' IMAGES='$(or $(IMAGES),agent controller)' \
		GO_BUILD="$(GO_BUILD)" GO_BUILD_CONTROLLER="$(GO_BUILD_CONTROLLER)" scripts/images.sh

image-tag: ## Print the images' tag
	@echo $(IMAGE_TAG)

generate: ## Make the chart's CRDs and the deep copies from controller/api
	scripts/generate.sh

manifests: ## Bring the chart up to date with VERSION and its values, and render it into deploy/ (needs helm)
	sed -i -E 's/^(version|appVersion): .*/\1: $(RELEASE)/' deploy/chart/Chart.yaml
	cp deploy/chart/values.yaml deploy/chart/defaults.yaml
	PATH="$$PATH:$(TOOLS)/kube/bin" scripts/manifests.sh deploy

demo: ## Leak addresses and collect them, in private namespaces
	@go run ./scripts/demo

test: ## Run the tests that need only Go and namespaces
	$(TEST) -timeout 30m ./...
	cd controller && $(TEST) ./...
	cd scripts/image && $(TEST) ./...

race: ## Run the concurrent code under the race detector (needs a C compiler)
	CGO_ENABLED=1 $(TEST) -race -timeout 30m ./store ./gc/...
	CGO_ENABLED=1 $(TEST) -race -timeout 30m -run 'Model|Storm' ./plugins/ipam-local
	cd controller && CGO_ENABLED=1 $(TEST) -race ./internal/podcidr/assigner ./internal/podcidr/cidrpool ./internal/podcidr/ec2prefix ./internal/fleet/monitor \
		./internal/kube/resource ./internal/shared/node/leaser ./internal/shared/cluster/allocator

e2e: ## Test on real containerd, Kubernetes and systemd (needs root)
	scripts/e2e-setup.sh
	$(MAKE) dist controller ARCHES=$$(go env GOARCH)
	$(MAKE) image ARCHES=$$(go env GOARCH)
	scripts/last-release.sh --image
	(cd controller && $(TEST) -tags e2e -timeout 20m ./e2e) & \
		$(TEST) -tags e2e -timeout 60m ./e2e; status=$$?; wait $$! && exit $$status

release-check: mutants ## Test what is too slow for every change: mutants, arm64, a second build, power cuts (needs root)
	scripts/e2e-setup.sh
	$(MAKE) dist
	$(TEST) -tags e2e,release -timeout 60m -run "^($$(sed -nE 's/^func (Test\w+).*/\1/p' e2e/release_check_test.go | paste -sd'|'))$$" ./e2e

lint: ## Run gofmt, go vet and golangci-lint on every module
	@unformatted=$$(gofmt -l $$(ls -d */ | grep -v '^bin/\|^dist/')); [ -z "$$unformatted" ] || { echo "gofmt would change: $$unformatted"; exit 1; }
	[ -x "$(LINTER)" ] || GOBIN="$(TOOLS)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
	for module in $(MODULES); do (cd $$module && go vet -tags e2e,release ./... && "$(LINTER)" run ./...) || exit 1; done
	scripts/generate.sh --check
	@# kubectl-ipam runs on other systems too, and so must what it shares with the nodes' programs.
	shared=$$(go list -C controller -deps ./cmd/kubectl-ipam | grep "^$$(go list -m)/internal/"); \
		for os in darwin windows; do GOOS=$$os go build $$shared || exit 1; done

bench: ## Measure against a plugin that stores nothing, and host-local
	$(if $(BENCH),,go test -C controller -run '^$$' -bench . -benchtime 1x ./cmd/kubectl-ipam ./internal/shared/adopt)
	scripts/last-release.sh
	go run ./scripts/bench $(BENCH)

bench-controller: build controller ## Measure the controller, the monitor and shared ranges (needs root)
	scripts/e2e-setup.sh
	scripts/last-release.sh --bench
	go test -C controller -tags e2e -timeout 90m -v -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x ./e2e

soak: ## Run the randomised tests 25 times as long
	SOAK=25 VERBOSE=1 $(TEST) -timeout 3h -run 'Storm|Model|SameAsHostLocal|PowerCut|Damaged|ChangingAddress|RemovalLoop|EachStepOfALook|StaysBounded' ./plugins/...
	cd controller && SOAK=25 VERBOSE=1 $(TEST) -timeout 3h -run Model ./internal/shared/cluster/clusterplan

# Instrumenting the AWS SDK would take the compiler many minutes and gigabytes.
fuzz: ## Fuzz each parser for FUZZTIME (default 10s)
	@grep -rHo --exclude-dir=.tools --include='*_test.go' '^func Fuzz[A-Za-z]*' . | while IFS=: read -r file target; do \
		go test -C "$$(dirname $$file)" -gcflags='github.com/aws/...=-d=libfuzzer=0' -run '^$$' -fuzz "^$${target#func }$$" -fuzztime $(or $(FUZZTIME),10s) || exit 1; done

mutants: ## Remove each safety rule in turn, and check that a test fails
	go run ./scripts/mutants

# sudo often has no Go on its PATH; then what `make build` left is installed.
install: $(if $(shell command -v go),build) ## Install; honours DESTDIR, PREFIX and CNI_BIN_DIR
	@[ -x bin/ipam-gc ] || { echo "go is not on PATH; run make build first" >&2; exit 1; }
	@$(INSTALL) SHARE=$(SHARE) packaging/install.sh

uninstall: ## Remove what install put in place
	@$(INSTALL) SHARE=packaging packaging/install.sh uninstall

dist: build ## Build tarballs, .debs and .rpms for amd64 and arm64 into dist/
	[ -x "$(NFPM)" ] || GOBIN="$(TOOLS)" go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
	VERSION='$(VERSION)' ARCHES='$(ARCHES)' GO_BUILD="$(GO_BUILD)" SHARE=$(SHARE) NFPM="$(NFPM)" scripts/dist.sh

release: ## Build all that a release has into dist/; PUSH=REPOSITORY pushes it, and KEY=FILE signs it
	scripts/conda-tools.sh syft cosign=3
	$(MAKE) dist image VERSION=$(RELEASE)
	VERSION=$(RELEASE) PUSH='$(PUSH)' KEY='$(KEY)' scripts/release.sh

cluster: ## Run three nodes in private namespaces until interrupted; SHARED=1 adds a macvlan network (needs root)
	scripts/e2e-setup.sh
	$(MAKE) controller image ARCHES=$$(go env GOARCH)
	go test -c -tags e2e -o $(TOOLS)/cluster ./e2e
	E2E_CLUSTER='$(IMAGE_TAG)' exec $(TOOLS)/cluster

clean: ## Remove all that was built or fetched
	rm -rf bin dist .tools
