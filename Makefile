# Each target first sets up what it needs in $(VENV). Only Python (3.11 or later) and Rust must be installed.
PYTHON ?= python3
VENV ?= .venv

BIN := $(abspath $(VENV))/bin
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(BIN):$(PATH)
export PYO3_PYTHON := $(BIN)/python
export PYO3_BUILD_EXTENSION_MODULE := 1

BENCHES ?= scan_short scan_zoo scan_forms scan_indexing scan_speed scan_engine scan_costs scan_operators attention attention_forms linear_attention decoding layers patterns loop train_step hugging_face

.PHONY: demo test lint test-arm test-avx512 lint-cross test-memory test-gpu test-emulated bench bench-gpu dist build

demo: build
	$(BIN)/blocksparse train

test: lint
	cargo test --workspace
	$(BIN)/python -m pytest

lint: build $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml blocksparse._native
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings

# These four need more tools, which docs/processors.md lists. They need no Python.
ARM := aarch64-unknown-linux-gnu
EMULATED_CRATES ?= --workspace --exclude blocksparse-bindings

test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER ?= qemu-aarch64 -L /usr/aarch64-linux-gnu
test-arm:
	PROPTEST_CASES=24 cargo test --target $(ARM) $(EMULATED_CRATES) --tests

test-avx512:
	tools/emulate-avx512 $(EMULATED_CRATES)

lint-cross:
	env -u PYO3_PYTHON PYO3_NO_PYTHON=1 cargo clippy --workspace --all-targets \
		--target $(ARM) --target aarch64-apple-darwin --target x86_64-pc-windows-msvc -- -D warnings

# Valgrind must watch for new code, which may come at the address of code that has been freed.
# Optimised safe Rust branches on bytes that were never set, so only accesses are checked. Valgrind's
# multiply-add loses the sign of a zero, which the two skipped tests would report.
test-memory:
	PROPTEST_CASES=24 cargo test --workspace --exclude blocksparse-bindings --tests --no-fail-fast --config \
		"target.'cfg(all())'.runner = 'valgrind --quiet --error-exitcode=1 --smc-check=all-non-file --undef-value-errors=no'" \
		-- --skip awkward_values --skip zeros_infinities

# Without a CUDA device the tests would all be skipped, and pass.
test-gpu: build $(VENV)/has-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA device'"
	$(BIN)/python -m pytest -m gpu

# What can be known of the GPU code without a GPU. `make test` takes a sample of the first.
test-emulated: build $(VENV)/has-dev
	BLOCKSPARSE_ALL=1 $(BIN)/python -m pytest tests/scan/test_cuda.py -m "not gpu"
	$(BIN)/python tools/flex_offline.py

bench-gpu: build
	$(BIN)/python benches/gpu.py

bench: build $(VENV)/has-bench
	set -e; for name in $(BENCHES); do echo "== $$name"; $(BIN)/python benches/$$name.py; done

# On Linux, zig links against an old glibc, and for both processors. Elsewhere the wheel is this machine's.
DIST_TARGETS ?= x86_64-unknown-linux-gnu $(ARM)

dist: $(VENV)/has-dist
	$(BIN)/maturin sdist --out dist
ifeq ($(shell uname -s),Linux)
	set -e; for target in $(DIST_TARGETS); do \
		test -d "$$(rustc --print target-libdir --target $$target)" || rustup target add $$target; \
		env -u PYO3_PYTHON $(BIN)/maturin build --release --zig --compatibility manylinux2014 --target $$target --out dist; \
	done
else
	$(BIN)/maturin build --release --out dist
endif

build: $(VENV)/has-base
	PIP_QUIET=1 $(BIN)/maturin develop --release --quiet

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The package's own requirements, or those of one extra, as pyproject.toml lists them.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	@$(BIN)/python -c "import tomllib; file = tomllib.load(open('pyproject.toml', 'rb')); project = file['project']; \
	print(*project['optional-dependencies'].get('$*', project['dependencies'] + file['build-system']['requires']), sep='\n')" > $@.txt
	$(BIN)/python -m pip install --requirement $@.txt
	@mv $@.txt $@
