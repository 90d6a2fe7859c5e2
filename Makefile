# build (default), install, uninstall, wheel, rpm, srpm, deb; and the checks in docs/testing.md.
# On Debian, most of them first install what they need and lack; see scripts/setup.

PREFIX ?= /usr/local
PLUGIN_DIR ?= $(PREFIX)/lib/slurm
export SLURM_VLLM_CACHE ?= /var/tmp/slurm-vllm
export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin
BUILD := $(or $(SLURM_VLLM_BUILD),target/release)
BUILT := $(if $(SLURM_VLLM_BUILD),,build)
# More than the cores: a cluster test mostly waits for Slurm's scheduler.
WORKERS ?= 4

AGENT := $(PREFIX)/bin/slurm-vllm
PLUGIN := $(PLUGIN_DIR)/spank_vllm.so
SHARE := $(PREFIX)/share
SNIPPET := $(SHARE)/slurm-vllm/10-vllm.conf
# A site with its own Slurm headers, or another distribution, gets no Debian packages.
SETUP := $(if $(and $(wildcard /etc/debian_version),$(if $(SLURM_INCLUDE_DIR),,yes)),scripts/setup,:)

.PHONY: build portable install uninstall wheel rpm srpm deb lint demo bench
.PHONY: test test-quick test-front-end test-slurm test-packages test-cgroups test-cgroups-short
.PHONY: test-campaign test-differential test-all
.NOTPARALLEL:

build:
	@$(SETUP) build
	cargo build --release --locked

# The same for glibc 2.28, and this machine's wheel, in target/portable.
portable:
	@$(SETUP) build wheel
	packaging/make-portable

# It builds nothing, so that `sudo make install` needs no Rust for root.
install:
	@test -e "$(BUILD)/slurm-vllm" -a -e "$(BUILD)/libspank_vllm.so" || \
		{ echo "Nothing is built in $(BUILD); run make first." >&2; exit 1; }
	install -D -m 755 "$(BUILD)/slurm-vllm" "$(DESTDIR)$(AGENT)"
	install -D -m 755 "$(BUILD)/libspank_vllm.so" "$(DESTDIR)$(PLUGIN)"
	install -D -m 644 packaging/site.toml "$(DESTDIR)$(SHARE)/slurm-vllm/site.toml"
	umask 022 && echo "optional $(PLUGIN) agent=$(AGENT)" >"$(DESTDIR)$(SNIPPET)"
	umask 022 && "$(BUILD)/slurm-vllm" generate --into "$(DESTDIR)$(SHARE)"
	@echo "To activate it, add this to plugstack.conf on every host: include $(SNIPPET)"

uninstall:
	rm -f "$(DESTDIR)$(AGENT)" "$(DESTDIR)$(PLUGIN)"
	! cd "$(DESTDIR)$(SHARE)" || rm -rf slurm-vllm man/man[17]/slurm-vllm*.[17] \
		bash-completion/completions/slurm-vllm zsh/site-functions/_slurm-vllm \
		fish/vendor_completions.d/slurm-vllm.fish

wheel:
	@$(SETUP) wheel
	packaging/make-portable wheel x86_64 aarch64

rpm:
	@$(SETUP) build wheel rpm
	packaging/make-rpm

srpm:
	@$(SETUP) build rpm
	packaging/make-rpm source

deb: $(BUILT)
	@$(SETUP) deb
	packaging/make-deb

test: test-quick
	@scripts/setup real $(if $(SLURM_VLLM_SLOW),eval)
	scripts/pytest -m real

test-quick: $(BUILT)
	@scripts/setup tools containers
	cargo test --workspace --locked
	scripts/pytest -m "not real and not packages" -n $(WORKERS)

test-front-end: $(BUILT)
	@scripts/setup tools containers
	scripts/pytest --front-end=command -m "not real and not packages" -n $(WORKERS) $(FILES)

test-slurm: $(BUILT)
	scripts/test-slurm "$(RELEASE)" -n $(WORKERS)

test-packages: export SLURM_VLLM_BUILD = target/portable
test-packages: portable
	@scripts/setup packages
	scripts/test-slurm 24.11 --prepare
	scripts/pytest -m packages -n 2 --dist loadfile
	scripts/test-source quick

test-cgroups: $(BUILT)
	scripts/test-cgroups

test-cgroups-short: $(BUILT)
	scripts/test-cgroups -m short

test-campaign: $(BUILT)
	@scripts/setup tools
	scripts/python -m campaign
	scripts/python -m campaign --extra-jobs

test-differential: $(BUILT)
	@scripts/setup tools
	scripts/python -m differential --runs 300

# Every test, the slow ones too, and the cluster tests on every Slurm release.
test-all: export SLURM_VLLM_SLOW = 1
test-all: lint test test-front-end wheel test-packages test-cgroups test-campaign test-differential
	scripts/test-slurm 24.11 -n $(WORKERS)
	scripts/test-slurm 26.05 -n $(WORKERS)
	scripts/test-slurm 26.05 -n $(WORKERS) --front-end=command
	scripts/test-source install pip rpm

lint:
	@scripts/setup build tools
	scripts/lint

demo: $(BUILT)
	@scripts/setup real
	scripts/demo

bench: $(BUILT)
	@scripts/setup tools
	scripts/python tests/bench/run.py
