PYTHON ?= python3
BIN := .venv/bin
LOCK := $(BIN)/uv pip compile --quiet --universal --generate-hashes --no-header --no-annotate --python-version 3.11
TRACE ?= trace
# The newest release, for `make test-upstream` and the burst in `make bench`. Another version, or a folder, works too.
KUBERNETES ?= 1.37.2
# How many test files run at once. Three keep two cores busy, and a fourth cluster only adds to their load.
WORKERS ?= 3
# A file's tests share a cluster, in order. tests/conftest.py gives the order of the files.
PYTEST = $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder --durations=30
# Otherwise every worker would compile every test file again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo demo-ui lint test test-main test-slow test-upstream test-nightly test-rest \
	test-rest-upstream upstream-programs test-seeds soak bench generate lock

# Where Python may not write bytecode itself, each process would compile the source again.
setup: .venv/.complete
	@$(BIN)/python -m compileall -q gpu_core controller dra_driver gpu_sandbox kubectl_gpu

.venv/.complete: pyproject.toml requirements/dev.txt
	@echo "Setting up .venv (about a minute)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check $$(grep -o '^uv==[0-9.]*' requirements/dev.txt)
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --require-hashes -r requirements/dev.txt
	$(BIN)/uv pip install --quiet --python .venv --no-deps --editable .
	touch $@

demo: setup
	$(BIN)/gpu-sandbox demo

demo-ui: setup
	$(BIN)/gpu-sandbox demo --ui

lint: setup
	$(BIN)/ruff format --check --quiet .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/generate.py --check

test: setup
	@$(MAKE) --no-print-directory --jobs=2 --keep-going lint test-main

test-main: setup
	$(PYTEST) -m "not slow and not upstream and not nightly"

test-slow: setup
	$(PYTEST) -m "slow and not each_release and not upstream and not nightly"

# The programs are installed first, so that progress shows and no test's time limit covers it.
upstream-programs test-upstream test-rest-upstream: export TEST_KUBERNETES = $(KUBERNETES)
upstream-programs: setup
	$(BIN)/python -m tests.support.release
	$(BIN)/python -m tests.support.nvidia
	$(BIN)/python -m tests.controller.provisioning.programs
	$(BIN)/python -m tests.workloads.programs

test-upstream: upstream-programs
	$(PYTEST) -m "(upstream or each_release) and not nightly"

# What the three above leave out, and then more seeds and more pods than they use.
test-nightly: setup
	@$(MAKE) --no-print-directory --jobs=1 --keep-going test-rest test-rest-upstream test-seeds soak

test-rest: setup
	$(PYTEST) -m "(nightly or slow and each_release) and not upstream"

test-rest-upstream: upstream-programs
	$(PYTEST) -m "(upstream or each_release) and nightly"

test-seeds: setup
	TEAM_SEEDS=1000 $(PYTEST) --dist=load -k "test_team_properties or test_start_time_properties"

soak: setup
	SOAK_PODS=2000 $(BIN)/pytest -s --timeout=3600 -k test_soak

bench: setup
	$(BIN)/python -m benchmarks --trace $(TRACE) --kubernetes $(KUBERNETES) $(ONLY)

generate: setup
	$(BIN)/python tools/generate.py

lock: setup
	$(LOCK) --extra dev pyproject.toml -o requirements/dev.txt
	$(LOCK) --constraint requirements/dev.txt requirements/image.in -o requirements/image.txt
