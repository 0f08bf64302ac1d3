PYTHON ?= python3
BIN := .venv/bin
LOCK := $(BIN)/uv pip compile --quiet --universal --generate-hashes --no-header --no-annotate --python-version 3.11
TRACE ?= trace
# The newest release, for `make test-upstream` and the burst in `make bench`. Another version, or a folder, works too.
KUBERNETES ?= 1.37.2
# Tests mostly wait for a kubelet, so two files run at once. A file's tests share a cluster, in order.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile

.PHONY: setup demo demo-ui lint test test-slow test-upstream soak bench generate lock

# Where Python may not write bytecode itself, each process would compile the source again.
setup: .venv/.complete
	@$(BIN)/python -m compileall -q controller dra_driver gpu_sandbox kubectl_gpu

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

test: lint
	$(PYTEST) --no-loadscope-reorder -m "not slow and not upstream"

test-slow: setup
	$(PYTEST) -m "slow and not upstream"

# The programs are installed first, so that progress shows and no test's time limit covers it.
test-upstream: export TEST_KUBERNETES = $(KUBERNETES)
test-upstream: setup
	$(BIN)/python -m tests.support.release
	$(BIN)/python -m tests.support.nvidia
	$(BIN)/python -m tests.autoscaling.programs
	$(PYTEST) --no-loadscope-reorder tests/autoscaling/test_real_autoscalers.py tests/autoscaling/test_kueue.py \
		tests/helm/test_installed.py tests/helm/test_scheduler_allocates.py \
		tests/kubernetes tests/nvidia tests/controller/test_like_the_scheduler.py

soak: setup
	SOAK_PODS=2000 $(BIN)/pytest -s --timeout=3600 tests/soak

bench: setup
	$(BIN)/python -m benchmarks --trace $(TRACE) --kubernetes $(KUBERNETES) $(ONLY)

generate: setup
	$(BIN)/python tools/generate.py

lock: setup
	$(LOCK) --extra dev pyproject.toml -o requirements/dev.txt
	$(LOCK) --constraint requirements/dev.txt requirements/image.in -o requirements/image.txt
