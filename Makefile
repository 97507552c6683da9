# Each target installs what it needs, outside the checkout. docs/architecture.md lists them.
ARCHES ?= aarch64 armv7 x86_64
PREFIX ?= /usr/local
HOST_ARCH := $(subst armv7l,armv7,$(shell uname -m))
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
FROM_GIT := $(abspath $(TARGET_DIR))/from-git
STATIC := $(CURDIR)/dist/edge-kube-proxy-$(HOST_ARCH)
# Tests and examples start in an empty network namespace.
CONTAINED := --config "target.'cfg(all())'.runner = '$(CURDIR)/tests/contain.sh'"
# The tests mostly wait, so more of them run at once than there are cores.
THREADS ?= 6
INTEGRATION := cargo $(CONTAINED) test --locked --test it -- --test-threads=$(THREADS)
EVERY_TEST := cargo $(CONTAINED) test --locked --workspace --tests -- --test-threads=$(THREADS)

# `make test-full` runs the tests whose names contain one of these words, and `make test` runs all
# the others. These run only kube-proxy:
FULL := ::kube_proxy_legacy ::kube_proxy_nft
# These need packages, earlier releases, or other distributions' programs:
FULL += arm:: chart:: install:: upgrade:: firewalls:: the_binary_alone_in_an_empty_root the_nft_of_three_debians
FULL += a_cluster_without_endpoint_slices
FULL += a_silent_link_is_noticed after_a_fault_of_the_link the_servers_name_is_resolved_again
FULL += a_restore_is_noticed_even_once
FULL += idle_connections_outlast a_list_may_take_22_seconds a_server_without_its_etcd a_list_in_pages
# These are slow, because they load thousands of rules or try many cases:
FULL += soak:: differential:: each_fallback_serves_alone what_kubectl_accepts x509:: a_thousand_services
FULL += a_load_larger_than_the_socket large_writes_get_through an_edit_of_equal_size
FULL += health_checks_never_take_the_descriptors no_file_takes_over

.PHONY: build demo test test-full lint update test-cluster test-vm test-dist test-differential simulate soak fuzz bench deny dist image release install clean

build:
	cargo build --locked --release

demo: build
	@tests/setup.sh network
	@tests/setup.sh cluster || true
	@cargo $(CONTAINED) run --locked --quiet --example demo -- $(abspath $(TARGET_DIR))/release/edge-kube-proxy

# The lab runs the static binary, because its C library differs from the host's. That is mostly
# built on one core, so the simulator runs meanwhile. Where it cannot be built, the lab runs cargo's
# own binary, except under CI.
test: lint
	tests/setup.sh network cluster
	rm -f $(STATIC)
	cross/build.sh $(HOST_ARCH) & $(MAKE) simulate NODE_HOURS=200 && \
		LAB_BINARY=$(STATIC) cargo test --locked --workspace --tests --no-run; status=$$?; wait; exit $$status
	test -x $(STATIC) || test "$$CI" != true
	LAB_BINARY=$$(test ! -x $(STATIC) || echo $(STATIC)) $(EVERY_TEST) $(FULL:%=--skip %)
	@test -x $(STATIC) || echo "warning: the static binary could not be built, so the tests ran on cargo's own" >&2

# All that `make test` leaves out. Its last step needs root. A static binary is mostly built on one
# core, so the earlier releases are built meanwhile, and later the simulator runs.
test-full:
	tests/setup.sh network cluster checks firewalls packaging
	tests/setup.sh released & $(MAKE) dist ARCHES="$(sort aarch64 $(HOST_ARCH))" && wait $$!
	LAB_BINARY=$(STATIC) $(EVERY_TEST) $(FULL)
	cross/build.sh armv7 & $(MAKE) simulate FIRST_SEED=1000 NODE_HOURS=800 && wait $$!
	tests/kconfig.sh $(TARGET_DIR)/debug/edge-kube-proxy
	tests/vm/run.sh armv7-kernel tx2 systemd ipvs
	$(MAKE) test-cluster

lint:
	tests/setup.sh checks
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo fmt --manifest-path tests/fuzz/Cargo.toml --check
	cargo clippy --manifest-path tests/fuzz/Cargo.toml --target-dir $(TARGET_DIR) --all-targets -- -D warnings
	shellcheck -x .ci/run $$(grep -rlE '^#(!/.*sh| shellcheck shell)' cross tests --exclude-dir=target --exclude-dir=corpus)

# Rewrites the files that tests compare with: golden rules, fragments, the reference, the man page,
# and the manifest that the chart makes.
update:
	tests/setup.sh packaging
	UPDATE=1 $(INTEGRATION) golden in_step explain_draws

# Needs root. The runner fences kubelet in, or refuses.
test-cluster:
	tests/setup.sh network cluster nodes packaging
	$(MAKE) image ARCHES=$(HOST_ARCH)
	parts=$$(tests/cluster/parts.sh) && \
		cargo --config "target.'cfg(all())'.runner = '$(CURDIR)/tests/cluster/lan.sh'" \
		run --locked --quiet --example cluster -- "$$parts"

# KERNEL, MODULES and IPTABLES boot your own; BINARY skips the build; BOARDS picks some VMs.
test-vm:
	test -n "$(BINARY)" || { arch=$$(tests/vm/run.sh --arch) && $(MAKE) dist ARCHES=$$arch; }
	tests/vm/run.sh $(or $(BOARDS),$(if $(KERNEL)$(MODULES)$(IPTABLES),own,all))

test-dist: dist
	tests/setup.sh network cluster checks packaging
	cargo install --force --locked --git file://$(CURDIR) --root $(FROM_GIT)
	INSTALLED_FROM_GIT=$(FROM_GIT) $(INTEGRATION) --include-ignored arm:: install::

test-differential:
	tests/setup.sh network cluster
	CLUSTERS=$(or $(CLUSTERS),300) $(INTEGRATION) --nocapture differential::

simulate:
	NODE_HOURS=$(or $(NODE_HOURS),20000) cargo run --locked --quiet --example simulate

soak:
	tests/setup.sh network cluster
	cross/build.sh $(HOST_ARCH)
	SOAK_SECONDS=$$(($(or $(MINUTES),30) * 60)) LAB_BINARY=$(STATIC) \
		$(INTEGRATION) --nocapture --include-ignored soak:: has_stalled

fuzz:
	tests/fuzz/run.sh $(or $(SECONDS_EACH),60)

bench:
	tests/setup.sh network cluster checks
	cross/build.sh $(HOST_ARCH)
	cargo $(CONTAINED) run --locked --example bench -- $(STATIC) $(CURDIR)/docs

deny:
	command -v cargo-deny >/dev/null || cargo install --locked cargo-deny@0.19.0
	cargo deny check --config cross/deny.toml licenses bans sources

dist:
	cross/build.sh $(ARCHES)
	cross/package.sh $(ARCHES)

image: dist
	cross/image.sh $(ARCHES)

# Publishes what `make image` left, if the tag names its version. IMAGE is a repository to push to.
release:
	test -f dist/edge-kube-proxy-$(TAG:v%=%)-aarch64.tar.gz
	test -f dist/edge-kube-proxy-$(TAG:v%=%)-image.tar
	gh release create $(TAG) --verify-tag --generate-notes dist/* cross/package/daemonset.yaml
	test -z "$(IMAGE)" || skopeo copy --all oci-archive:dist/edge-kube-proxy-$(TAG:v%=%)-image.tar docker://$(IMAGE):$(TAG:v%=%)
	test -z "$(IMAGE)" || skopeo copy --all oci-archive:dist/edge-kube-proxy-$(TAG:v%=%)-image-nftables.tar docker://$(IMAGE):$(TAG:v%=%)-nftables

# Under sudo there may be no cargo, so a binary that `make` has built is taken as it is.
install:
	test -x $(TARGET_DIR)/release/edge-kube-proxy && ! command -v cargo >/dev/null || $(MAKE) build
	PREFIX=$(PREFIX) DESTDIR=$(DESTDIR) cross/package/install.sh $(TARGET_DIR)/release/edge-kube-proxy

clean:
	cargo clean
	rm -rf dist
