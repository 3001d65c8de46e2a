BUILT = $(or $(CARGO_TARGET_DIR),target)/release

.PHONY: help build install deb dist demo demo-rdma test test-all lint simulate soak outages image packaging bench bench-rdma

help:
	@echo 'make demo       Redis behind the proxy and the gateway, over shared memory'
	@echo 'make demo-rdma  the same over real verbs, in a Soft-RoCE guest'
	@echo 'make build      the programs, in target/release'
	@echo 'make install    those, the unit, sample configs, completions and man pages, under PREFIX=/usr/local'
	@echo 'make deb        the same as a Debian package'
	@echo 'make dist       tarballs, Debian packages and wheels for glibc 2.28, in dist/; ARGS=x86_64 builds for that alone'
	@echo 'make test       the lints, the tests on this host and the software card, and the main job on Soft-RoCE'
	@echo 'make test-all   those, every test on Soft-RoCE, and the check for aarch64 and the oldest Rust'
	@echo 'make lint       the lints alone'
	@echo 'make simulate   a million simulated runs of the engine, with faults'
	@echo 'make soak       20 minutes of churn and faults, watching memory and descriptors'
	@echo 'make outages    job queues and clients through outages, directly and through the proxy'
	@echo 'make image      the container image, built with no registry and run in the guest'
	@echo 'make packaging  the committed tree, installed as a user would: from a git URL, and as a package in a bare root'
	@echo 'make bench      rdmux beside a direct connection, HAProxy and twemproxy; ARGS=--quick takes two minutes'
	@echo 'make bench-rdma TCP beside RDMA: on the software card, or to SERVER=HOST:PORT MEMLOCK=unlimited'

demo:
	@lab/packages demo
	@lab/demo shm

demo-rdma:
	@lab/packages demo verbs guest
	@lab/demo rdma

build:
	@lab/packages build verbs
	cargo build --release --locked -p rdmux -p rdmux-bench

# Under sudo there is usually no cargo, so it installs what `make build` has left.
install: $(if $(shell command -v cargo),build)
	@test -x $(BUILT)/rdmux || { echo 'error: there is nothing to install. Run `make build` first' >&2; exit 1; }
	deploy/install $(BUILT)

deb: build
	@lab/packages deb
	deploy/deb $(BUILT)

dist:
	@lab/packages build verbs deb python
	deploy/dist $(ARGS)

test: lint
	lab/test host clients conformance+card main-job python

test-all: lint
	lab/portability
	lab/test

simulate:
	@lab/packages build
	cargo run --locked --profile lab -p rdmux-simulator -- $(ARGS)

soak:
	lab/test soak

outages:
	@lab/packages demo verbs outages
	lab/outages/run $(ARGS)

image:
	@lab/packages demo verbs guest image
	lab/image

bench:
	lab/bench host $(ARGS)

bench-rdma:
	lab/bench verbs $(if $(SERVER),--server $(SERVER)) $(if $(MEMLOCK),--valkey-memlock $(MEMLOCK)) $(ARGS)

packaging:
	@lab/packages demo verbs guest image libclangs
	lab/packaging

lint:
	@lab/packages demo verbs test
	cargo fmt --all --check
	rustfmt --check --edition 2024 lab/fuzz/fuzz_targets/*.rs
	cargo clippy --workspace --all-targets --locked --all-features -- -D warnings
	cargo clippy --workspace --all-targets --locked --no-default-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --workspace --no-deps --locked --all-features
	folder=$$(lab/clients) && for job in check 'format --check'; do $$folder/venv/bin/ruff $$job --no-cache . || exit; done
	folder=$$(lab/python) && $$folder/bin/mypy --strict --cache-dir /dev/null lab/simulator/mutants.py && cd client-lib/python && $$folder/bin/mypy --cache-dir /dev/null
	shellcheck --external-sources $$(grep -rlE --exclude-dir=target '^#!.*sh$$|^# shellcheck' .ci deploy lab)
