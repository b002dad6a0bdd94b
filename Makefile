# Each target sets up what it needs in .venv, given Python and Rust.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 3000

# These reach the launcher through the environment and unexpanded, so that neither make nor the shell reads them.
override MODEL := $(value MODEL)
override PORT := $(value PORT)
export MODEL PORT
# Where rustup puts cargo, for a shell that was opened before it did.
export PATH := $(PATH):$(HOME)/.cargo/bin

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
# A test mostly waits for one process to start, so two run at once, on a thread each.
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
MESSAGES := server/text_generation_server/shard/shard_pb2.py
BUILD_INPUTS := pyproject.toml setup.py Cargo.toml Cargo.lock $(shell find proto router kernels/cpu \
	-name tests -prune -o \( -name '*.rs' -o -name '*.proto' -o -name 'page.*' -o -name Cargo.toml \) -print)

# The Triton that the oldest torch in pyproject.toml requires. It is kept apart from the one that is installed.
OLDEST_TRITON := 3.6.0
OLDEST_TRITON_DIR := $(VENV)/triton-$(OLDEST_TRITON)

# Release mode reuses the installed build's dependencies and optimises the kernels. Our own crates keep their checks.
CARGO_TEST_FLAGS := --release $(foreach crate,text-generation-router text-generation-kernels, \
	--config profile.release.package.$(crate).debug-assertions=true \
	--config profile.release.package.$(crate).overflow-checks=true)

.PHONY: help install run test test-clients test-deploy soak test-install test-avx2 test-neon check-gpu-kernels \
	check-gpu-floor bench lint format toolchain
.NOTPARALLEL:

help:
	@echo 'make run                serve a small model on 127.0.0.1; MODEL=... and PORT=... choose others'
	@echo 'make install            only build, and install the commands in $(BIN)'
	@echo 'make test               run the Rust and Python tests'
	@echo 'make test-clients       check against lm-eval, schemathesis, Chromium and the published chat templates'
	@echo 'make test-deploy        check the image, the chart, the dashboard and several hosts; needs root'
	@echo 'make test-install       install from a wheel and from a git URL, and serve with each'
	@echo 'make test-avx2          run the kernels with no instruction set above AVX2'
	@echo 'make test-neon          run the kernels on an emulated Arm CPU'
	@echo 'make check-gpu-kernels  compile the GPU kernels for five GPUs, and test them in the interpreter'
	@echo 'make check-gpu-floor    compile every model and format for an H100 with Triton $(OLDEST_TRITON), the oldest supported'
	@echo 'make soak               send 10,000 mixed requests to a tiny cache, and set hostile callers beside a good one'
	@echo 'make bench              race llama.cpp, and time the kernels and DeepSeek-V4, in about 40 minutes'
	@echo 'make lint               check formatting, lints and types'
	@echo 'make format             format all code'

install: $(VENV)/.installed

run: install
	@exec $(BIN)/text-generation-launcher --model-id="$$MODEL" --quantize fp8 --hostname 127.0.0.1 --port="$$PORT"

test: install $(VENV)/.test-tools
	cargo test --workspace $(CARGO_TEST_FLAGS)
	$(PYTEST_IN_PARALLEL)

# Needs Debian's chromium and chromium-driver. text-generation pins an old huggingface_hub, which it works without.
test-clients: install $(VENV)/.test-tools $(VENV)/.clients-tools
	$(PIP) install --quiet --no-deps text-generation
	$(BIN)/pytest -m clients integration-tests/clients

# .ci/run shows how to install the programs that it needs.
test-deploy: install $(VENV)/.test-tools
	$(BIN)/pytest -m deploy integration-tests/deploy

soak: install $(VENV)/.test-tools
	$(BIN)/pytest -m soak integration-tests/test_soak*.py

test-install: install $(VENV)/.test-tools
	$(BIN)/pytest -m install integration-tests/test_install.py

# `ops` has the kernels' Rust tests for each instruction set. With --package, features would differ and be rebuilt.
test-avx2: install $(VENV)/.test-tools
	BENTHIC_MAX_ISA=avx2 cargo test --workspace --test ops $(CARGO_TEST_FLAGS)
	BENTHIC_MAX_ISA=avx2 $(PYTEST_IN_PARALLEL) kernels/tests

# Needs Rust's standard library for the target, and Debian's gcc-aarch64-linux-gnu and qemu-user.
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
	cargo fmt --all --check
	PYO3_PYTHON="$$PWD/$(BIN)/python" cargo clippy --locked --workspace --all-targets --all-features -- -D warnings

format: $(VENV)/.lint-tools
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	cargo fmt --all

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

$(VENV)/.installed: $(VENV)/.created $(BUILD_INPUTS) $(MESSAGES) | toolchain
	@echo 'Building. The first time, compiling Rust and downloading torch take several minutes.'
	$(PIP) install --editable .
	@touch $@

$(OLDEST_TRITON_DIR)/.installed: $(VENV)/.created
	$(PIP) install --quiet --no-deps --upgrade --target $(@D) triton==$(OLDEST_TRITON)
	@touch $@

# Written by the build, so its absence calls for one.
$(MESSAGES):

$(VENV)/.%-tools: $(VENV)/.created pyproject.toml
	$(PIP) install --quiet --group $*
	@touch $@
