# Each target installs what it needs into .venv. Only Python, Rust and a C compiler must be there already.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 3000

# MODEL and PORT reach the launcher unexpanded, through the environment, so that no character in them is interpreted.
override MODEL := $(value MODEL)
override PORT := $(value PORT)
export MODEL PORT
# A shell that was opened before rustup was installed lacks cargo on its PATH.
export PATH := $(PATH):$(HOME)/.cargo/bin

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
# A test spends most of its time waiting for a process to start, so two tests run at once, with one thread each.
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
GENERATED_PROTO := server/text_generation_server/shard/shard_pb2.py
BUILD_INPUTS := pyproject.toml setup.py Cargo.toml Cargo.lock \
	server/text_generation_server/launcher/args/router_defaults.json $(shell find proto router kernels/cpu \
	-name tests -prune -o \( -name '*.rs' -o -name '*.proto' -o -path '*/playground/*' -o -name Cargo.toml \) -print)

# The oldest torch that pyproject.toml allows requires this Triton. It is installed beside the current one.
OLDEST_TRITON := 3.6.0
OLDEST_TRITON_DIR := $(VENV)/triton-$(OLDEST_TRITON)

# Release mode reuses the installed build's dependencies and optimises the kernels. Our own crates keep their checks.
CARGO_TEST_FLAGS := --release $(foreach crate,text-generation-router text-generation-kernels, \
	--config profile.release.package.$(crate).debug-assertions=true \
	--config profile.release.package.$(crate).overflow-checks=true)

# The quick tier leaves out the tests that download a model, start a server or run whole commands.
QUICK_TESTS := kernels/tests $(addprefix server/tests/,checkpoint launcher models project weights)

.PHONY: help install run test-quick test test-clients test-deploy soak test-install test-avx2 test-neon \
	check-gpu-kernels check-gpu-floor bench lint format lock toolchain
.NOTPARALLEL:

help:
	@echo 'make run                serve a small model on 127.0.0.1; MODEL=... and PORT=... choose others'
	@echo 'make install            only build, and install the commands in $(BIN)'
	@echo 'make test-quick         run the fast unit tests, with no download'
	@echo 'make test               run the Rust and Python tests'
	@echo 'make test-clients       check against Codex, Claude Code, lm-eval, schemathesis, Chromium and chat templates; needs root'
	@echo 'make test-deploy        check the image, the chart, the dashboard and several hosts; needs root'
	@echo 'make test-install       install from a wheel and from a git URL, and serve with each'
	@echo 'make test-avx2          run the kernels with no instruction set above AVX2'
	@echo 'make test-neon          run the kernels on an emulated Arm CPU'
	@echo 'make check-gpu-kernels  compile the GPU kernels for five GPUs, and test them in the interpreter'
	@echo 'make check-gpu-floor    compile every model and format for an H100 with Triton $(OLDEST_TRITON), the oldest supported'
	@echo 'make soak               send 10,000 mixed requests to a tiny cache, then run abusive clients beside a normal one'
	@echo 'make bench              race llama.cpp, and time the kernels and DeepSeek-V4, in about an hour and a half'
	@echo 'make lint               check formatting, lints, types and the import order'
	@echo 'make format             format all code'
	@echo 'make lock               update requirements.lock from pyproject.toml; LOCK_FLAGS=--upgrade takes new releases'

install: $(VENV)/.installed

run: install
	@exec $(BIN)/text-generation-launcher --model-id="$$MODEL" --quantize fp8 --hostname 127.0.0.1 --port="$$PORT"

test-quick: install $(VENV)/.test-tools
	cargo test --workspace --lib --bins $(CARGO_TEST_FLAGS)
	$(PYTEST_IN_PARALLEL) $(QUICK_TESTS)

test: install $(VENV)/.test-tools
	cargo test --workspace $(CARGO_TEST_FLAGS)
	$(PYTEST_IN_PARALLEL)

# This needs Debian's chromium, chromium-driver and iproute2, and root for the coding agents' network namespaces.
# TGI's client, text-generation, is installed without its dependencies: it pins an old huggingface_hub, but works
# with ours.
test-clients: install $(VENV)/.test-tools $(VENV)/.clients-tools
	$(PIP) install --quiet --no-deps text-generation
	$(BIN)/pytest -m clients integration-tests/clients

# CONTRIBUTING.md lists the programs that this needs, and .ci/run installs them.
test-deploy: install $(VENV)/.test-tools
	$(BIN)/pytest -m deploy integration-tests/deploy

soak: install $(VENV)/.test-tools
	$(BIN)/pytest -m soak integration-tests/test_soak*.py

test-install: install $(VENV)/.test-tools
	$(BIN)/pytest -m install integration-tests/test_install.py

# `ops` holds the kernels' Rust tests. --package would select other features than `make test`, and force a rebuild.
test-avx2: install $(VENV)/.test-tools
	BENTHIC_MAX_ISA=avx2 cargo test --workspace --test ops $(CARGO_TEST_FLAGS)
	BENTHIC_MAX_ISA=avx2 $(PYTEST_IN_PARALLEL) kernels/tests

# This needs Rust's standard library for the target, and Debian's gcc-aarch64-linux-gnu and qemu-user.
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu
test-neon:
	cargo test --package text-generation-kernels --release --target aarch64-unknown-linux-gnu --target-dir target/neon

check-gpu-kernels: install $(VENV)/.test-tools
	PYTHONPATH=testing $(BIN)/python kernels/tests/gpu/compile.py
	$(BIN)/pytest -m triton server/tests/shard/test_dry_runs.py
	TRITON_INTERPRET=1 $(PYTEST_IN_PARALLEL) -m triton

check-gpu-floor: install $(VENV)/.test-tools $(OLDEST_TRITON_DIR)/.installed
	PYTHONPATH=$(OLDEST_TRITON_DIR):testing $(BIN)/python kernels/tests/gpu/compile.py --floor --all sm_90

bench: install $(VENV)/.bench-tools
	$(BIN)/python benchmarks/table.py target/bench
	$(BIN)/python benchmarks/roofline.py
	$(BIN)/python benchmarks/deepseek_v4.py target/bench

lint: install $(VENV)/.test-tools $(VENV)/.lint-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	cargo fmt --all --check
	PYO3_PYTHON="$$PWD/$(BIN)/python" cargo clippy --locked --workspace --all-targets --all-features -- -D warnings

format: $(VENV)/.lint-tools
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	cargo fmt --all

# A universal lock holds markers for every platform, so one file serves the x86-64 and Arm images.
# It has no hashes, because torch's CPU and CUDA builds are different files with the same version.
lock: $(VENV)/.created
	$(PIP) install --quiet 'uv>=0.9'
	$(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
		--custom-compile-command 'make lock' --output-file requirements.lock $(LOCK_FLAGS)

toolchain:
	@need=$$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml); \
	have=$$(cargo --version 2>/dev/null | cut -d ' ' -f 2); \
	printf '%s\n' "$$need" "$${have:-0}" | sort -C -t . -k 1,1n -k 2,2n || \
	{ echo "Benthic needs Rust $$need or newer, and found $${have:-none}. Install or update it with rustup." >&2; exit 1; }
	@command -v "$${CC:-cc}" >/dev/null || \
	{ echo "Rust needs a C compiler to link with, and found none. Install gcc or clang." >&2; exit 1; }

$(VENV)/.created: | toolchain
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
	{ echo "Benthic needs Python 3.11 or newer, and $(PYTHON) is older or missing. PYTHON=... names another." >&2; exit 1; }
	"$(PYTHON)" -m venv $(VENV)
	$(PIP) install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.installed: $(VENV)/.created $(BUILD_INPUTS) $(GENERATED_PROTO) | toolchain
	@echo 'Building. The first time, compiling Rust and downloading torch take several minutes.'
	$(PIP) install --editable .
	@touch $@

$(OLDEST_TRITON_DIR)/.installed: $(VENV)/.created
	$(PIP) install --quiet --no-deps --upgrade --target $(@D) triton==$(OLDEST_TRITON)
	@touch $@

# The build writes this file. The empty rule makes its absence trigger a build.
$(GENERATED_PROTO):

$(VENV)/.%-tools: $(VENV)/.created pyproject.toml
	$(PIP) install --quiet --group $*
	@touch $@
