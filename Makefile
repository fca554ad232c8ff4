# Every target sets up what it needs. torch is several GB, so `make VENV=/some/env test`
# reuses an environment that already has it.
VENV ?= .venv
PYTHON ?= python3

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.shardpipe-installed
ORACLES := $(VENV)/.shardpipe-oracles
NATIVE := src/shardpipe/_native.abi3.so
RUST := $(shell find native \( -name target -o -name fuzz \) -prune -o \( -name '*.rs' -o -name 'Cargo.*' \) -print)
PIP_APART := $(BIN)/python -m pip install --quiet --upgrade --no-deps --target
CARGO := cd native && PYO3_PYTHON=$(BIN)/python cargo

# The demo needs only shardpipe's own dependencies. Every other target needs the dev extras too.
EXTRAS := $(if $(filter-out demo,$(MAKECMDGOALS)),[dev])

# $(INSTALLED) names the checkout that installed into the environment last, and its extras.
# Install again unless that was this checkout, with at least the extras that are needed.
FOUND := $(if $(wildcard $(NATIVE)),$(shell cat $(INSTALLED) 2>/dev/null))
ifneq ($(FOUND),$(CURDIR)[dev])
ifneq ($(FOUND),$(CURDIR)$(EXTRAS))
.PHONY: $(INSTALLED)
endif
endif

.PHONY: demo test lint format bench soak fuzz dist check-dist install s3-server browser

demo: install
	$(BIN)/shardpipe demo

test: install $(ORACLES)
	$(CARGO) test --locked --workspace --exclude shardpipe-binding
	$(BIN)/python -m pytest -n 2 --dist loadfile $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CARGO) fmt --all --check
	$(CARGO) fmt --manifest-path fuzz/Cargo.toml --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(CARGO) fmt --all
	$(CARGO) fmt --manifest-path fuzz/Cargo.toml

bench: install
	$(BIN)/python benchmarks/run_all.py $(BENCH_ARGS)

soak: install
	PYTHONPATH=tests $(BIN)/python -m graphs.soak
	PYTHONPATH=tests $(BIN)/python -m crash.killing
	PYTHONPATH=tests $(BIN)/python -m crash.killing --append --kills 400
	SOAK=1 $(BIN)/python -m pytest tests/crash tests/engine/load/remixing \
		tests/graphs/test_real_ranks.py tests/storage/remote/test_remote_appends.py
	PYTHONPATH=tests $(BIN)/python -m crash.killing --on-ranks --kills 200
	PYTHONPATH=tests $(BIN)/python -m crash.killing --on-ranks --append --kills 100

# RUSTC_BOOTSTRAP lets a stable toolchain use AddressSanitizer. The lock file is copied so that the
# versions under test are those that ship.
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard native/fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 120
fuzz: install | $(VENV)/fuzz/bin/cargo-fuzz
	PYTHONPATH=tests $(BIN)/python native/fuzz/seeds.py
	cp native/Cargo.lock native/fuzz/
	cd native && for target in $(FUZZ_TARGETS); do \
		RUSTC_BOOTSTRAP=1 $(abspath $(VENV))/fuzz/bin/cargo-fuzz run $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=20 || exit; \
	done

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
	$(BIN)/python -m pip install --editable '.$(EXTRAS)'
	$(BIN)/python -m compileall -q src
	echo '$(CURDIR)$(EXTRAS)' > $@

# Other tools' own readers, which the tests compare against. They clash with our dependencies or
# are large, so each goes in a folder of its own. trl asks for Python 3.11, but runs on 3.10.
$(ORACLES): Makefile | $(BIN)/python
	$(PIP_APART) $(VENV)/zarr2 'zarr==2.18.*' 'numcodecs<0.16' asciitree fasteners deprecated wrapt
	$(PIP_APART) $(VENV)/megatron 'megatron-core>=0.15,<0.17'
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python 'trl>=1.20,<1.22'
	touch $@

# Without it, `make test` skips the tests of object storage.
s3-server: | $(VENV)/tools/bin/rclone

$(VENV)/tools/bin/rclone: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/tools --channel conda-forge rclone

# Without one, `make test` skips the tests that open the page of `inspect --html`. Elsewhere than on
# Debian, put Chromium or Chrome on the PATH.
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=120
browser:
	command -v chromium-headless-shell || { $(APT) update; \
		$(APT) install --no-install-recommends chromium-headless-shell fonts-dejavu-core; }

$(VENV)/fuzz/bin/cargo-fuzz: | $(BIN)/python
	cargo install --locked --root $(VENV)/fuzz cargo-fuzz

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
