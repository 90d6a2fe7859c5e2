# build (default), test, test-quick, lint, demo, bench, test-slurm, install, uninstall.
# All but the last two first install what they need and lack; see scripts/setup.

PREFIX ?= /usr/local
export SLURM_VLLM_CACHE ?= /var/tmp/slurm-vllm
export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin
BUILD := $(or $(SLURM_VLLM_BUILD),target/release)
# More than the cores: a cluster test mostly waits for Slurm's scheduler.
WORKERS ?= 4

AGENT := $(PREFIX)/bin/slurm-vllm
PLUGIN := $(PREFIX)/lib/slurm/spank_vllm.so
SNIPPET := $(PREFIX)/share/slurm-vllm/10-vllm.conf

.PHONY: build test test-quick lint demo bench test-slurm install uninstall
.NOTPARALLEL:

# A site with its own Slurm headers, or another distribution, gets no Debian packages.
build:
	@if [ -e /etc/debian_version ] && [ -z "$(SLURM_INCLUDE_DIR)" ]; then scripts/setup build; fi
	cargo build --release --locked

test: test-quick
	@scripts/setup real
	scripts/pytest -m real

test-quick: build
	@scripts/setup tools apptainer
	cargo test --workspace --locked
	scripts/pytest -m "not real" -n $(WORKERS)

lint:
	@scripts/setup build tools
	scripts/lint

demo: build
	@scripts/setup real
	scripts/demo

bench: build
	@scripts/setup tools
	scripts/python tests/bench/run.py

test-slurm:
	scripts/test-slurm "$(RELEASE)" -n $(WORKERS)

# It builds nothing, so that `sudo make install` needs no Rust for root.
install:
	@test -e "$(BUILD)/slurm-vllm" -a -e "$(BUILD)/libspank_vllm.so" || \
		{ echo "Nothing is built in $(BUILD); run make first." >&2; exit 1; }
	install -D -m 755 "$(BUILD)/slurm-vllm" "$(DESTDIR)$(AGENT)"
	install -D -m 755 "$(BUILD)/libspank_vllm.so" "$(DESTDIR)$(PLUGIN)"
	echo "optional $(PLUGIN) agent=$(AGENT)" | install -D -m 644 /dev/stdin "$(DESTDIR)$(SNIPPET)"
	@echo "To activate it, add this to plugstack.conf on every host: include $(SNIPPET)"

uninstall:
	rm -f "$(DESTDIR)$(AGENT)" "$(DESTDIR)$(PLUGIN)" "$(DESTDIR)$(SNIPPET)"
	rmdir "$(DESTDIR)$(dir $(SNIPPET))" 2>/dev/null || true
