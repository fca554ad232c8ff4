# Every target sets up what it needs. torch is several GB, so `make VENV=/some/env test`
# reuses an environment that already has it.
VENV ?= .venv
PYTHON ?= python3

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.shardpipe-installed
ORACLES := $(VENV)/.shardpipe-oracles
NATIVE := src/shardpipe/_native.abi3.so
RUST := $(shell find native -name target -prune -o \( -name '*.rs' -o -name 'Cargo.*' \) -print)
PIP_APART := $(BIN)/python -m pip install --quiet --upgrade --no-deps --target
CARGO := cd native && PYO3_PYTHON=$(BIN)/python cargo

# A shared environment points at the checkout that installed into it last.
ifneq ($(shell cat $(INSTALLED) 2>/dev/null)$(wildcard $(NATIVE)),$(CURDIR)$(NATIVE))
.PHONY: $(INSTALLED)
endif

.PHONY: demo test lint format bench soak dist check-dist install s3-server

demo: install
	$(BIN)/shardpipe demo

test: install $(ORACLES)
	$(CARGO) test --locked --workspace --exclude shardpipe-binding
	$(BIN)/python -m pytest -n 2 --dist loadfile $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(CARGO) fmt --all

bench: install
	$(BIN)/python benchmarks/run_all.py $(BENCH_ARGS)

soak: install
	PYTHONPATH=tests $(BIN)/python -m crash.killing

dist: install
	rm -rf dist
	$(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out dist
	$(BIN)/maturin sdist --out dist

# KINDS may also name sdist and git.
KINDS ?= wheel
check-dist: dist
	$(BIN)/python tests/release/check_install.py $(KINDS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(RUST) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	echo '$(CURDIR)' > $@

# Other tools' own readers, which the tests compare against. They clash with our dependencies or
# are large, so each goes in a folder of its own.
$(ORACLES): Makefile | $(BIN)/python
	$(PIP_APART) $(VENV)/zarr2 'zarr==2.18.*' 'numcodecs<0.16' asciitree fasteners deprecated wrapt
	$(PIP_APART) $(VENV)/megatron 'megatron-core>=0.15,<0.17'
	touch $@

# Without it, `make test` skips the tests of object storage.
s3-server: | $(VENV)/tools/bin/rclone

$(VENV)/tools/bin/rclone: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/tools --channel conda-forge rclone

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
