# Tests and benchmarks build sealed network namespaces. The cloak needs real root, so they run under sudo.
ifneq ($(shell id -u),0)
AS_ROOT := --config 'target."cfg(unix)".runner = ["sudo", "-E", "env", "PATH=$(PATH):/usr/sbin"]'
SUDO := sudo -E
endif

# Cargo's profile for the image and the guests. PROFILE=dev builds far faster, and runs far slower in a guest.
PROFILE ?= production
BUILT := $(or $(CARGO_TARGET_DIR),target)/$(PROFILE:dev=debug)/rhumb
# `make dist` builds for this machine, and for whichever of the two architectures it is not.
OTHER_CPU := $(if $(filter aarch64,$(shell uname -m)),x86_64,aarch64)
OTHER_TARGET := $(OTHER_CPU)-unknown-linux-gnu
# Where the tests keep Kubernetes and their other programs.
export RHUMB_TOOLS ?= $(HOME)/.cache/rhumb/tools

.PHONY: test test-grpcurl test-cluster test-kernels test-dist soak fuzz bench bench-quick bench-micro bench-scale bench-idle
.PHONY: lint static image other-image dist crd

# For example: make test ARGS='--test e2e a_failed_connect'
test:
	.ci/install test
	tests/previous-release
	cargo test --locked --workspace $(AS_ROOT) $(ARGS)

# Apart, so that `make test` needs no micromamba.
test-grpcurl:
	.ci/install grpcurl
	cargo test --locked --workspace --test e2e $(AS_ROOT) -- --ignored grpcurl

# For example: make test-cluster SUITES=main CASES='overlap uninstall'
SUITES ?= $(if $(CASES),main,main oldest)
test-cluster: image
	.ci/install cluster
	tests/previous-release
	deploy/dist.sh target/image target/dist
	set -e; for suite in $(SUITES); do SUITE=$$suite $(SUDO) tests/cluster/run $(CASES); done

# For example: make test-kernels PARTS=short
PARTS ?= short modules long cluster
test-kernels: $(if $(filter cluster,$(PARTS)),image)
	.ci/install test cluster kernels
	$(SUDO) tests/kernels/run "$$(cargo test --locked --workspace --profile $(PROFILE) --test e2e --no-run --message-format json | \
		jq -r 'select(.target.name == "e2e").executable')" $(PARTS)

test-dist: dist
	.ci/install kernels arm64
	tests/kernels/arm64 target/dist

# For example: make soak SEED=7 LENGTH=600
soak:
	.ci/install test
	RHUMB_SOAK_SEED=$(or $(SEED),$(shell date +%s)) RHUMB_SOAK_SECONDS=$(or $(LENGTH),300) \
		cargo test --locked --workspace --test e2e $(AS_ROOT) soak:: -- --nocapture

# For example: make fuzz TARGETS='dns cni' LENGTH=600
fuzz:
	tests/fuzz/run $(TARGETS)

# For example: make bench ARGS='--rounds 3 --only http1'
bench:
	.ci/install bench
	tests/previous-release optimised
	cargo bench --locked --bench proxies $(AS_ROOT) -- $(ARGS)

bench-quick:
	$(MAKE) bench ARGS='--quick $(ARGS)'

bench-micro:
	cargo bench --locked --bench micro -- $(ARGS)

# For example: make bench-scale ARGS='--only node,streams'
bench-scale:
	cargo bench --locked --bench scale $(AS_ROOT) -- $(ARGS)

# It needs a hard limit (ulimit -Hn) of 2.5 descriptors for each connection, and 2,500 more.
bench-idle:
	cargo bench --locked --bench idle $(AS_ROOT) -- $(CONNECTIONS)

# One static binary, since it also runs on the node itself, as the CNI plugin.
static:
	cargo rustc --locked --profile $(PROFILE) --bin rhumb -- -C target-feature=+crt-static
	install -D $(BUILT) target/image/root/rhumb
	install -m 644 LICENSE target/image/root/

image: static
	deploy/image.sh target/image/root localhost/rhumb:dev /rhumb target/image/rhumb.tar

other-image:
	.ci/install cross
	cargo rustc --locked --profile $(PROFILE) --target $(OTHER_TARGET) --bin rhumb \
		--config 'target.$(OTHER_TARGET).linker = "$(OTHER_CPU)-linux-gnu-gcc"' -- -C target-feature=+crt-static
	install -D $(or $(CARGO_TARGET_DIR),target)/$(OTHER_TARGET)/$(PROFILE:dev=debug)/rhumb target/other-image/root/rhumb
	install -m 644 LICENSE target/other-image/root/
	deploy/image.sh target/other-image/root localhost/rhumb:dev /rhumb target/other-image/rhumb.tar \
		$(if $(filter aarch64,$(OTHER_CPU)),arm64,amd64)

dist: image other-image
	.ci/install dist
	deploy/dist.sh target/image target/dist target/other-image

crd:
	cargo run --locked --quiet -- crd > deploy/helm/rhumb/templates/crd.yaml

lint:
	.ci/install lint
	cargo fmt --all --check
	cargo check --locked --workspace
	cargo clippy --locked --workspace --all-targets -- -D warnings
	npm run --prefix tests/browser --silent lint
	pyflakes3 tests/cluster/*.py tests/e2e/fidelity/apps
	cppcheck --quiet --enable=warning,style --error-exitcode=1 '-DSEC(name)=' tests/e2e/platform/*.c
	shellcheck .ci/* tests/kernels/* tests/previous-release tests/fuzz/run tests/fuzz/instrument deploy/*.sh tests/cluster/run tests/cluster/*.sh tests/cluster/cases/*.sh
