# Each target installs what it needs into $(VENV). ARGS goes to `orchestrate run` or to pytest:
#   make run ARGS="--op softmax"        make test ARGS="-k golden"

VENV ?= .venv
SUITE ?= suites/full.toml
JOBS ?= 2
# The `xfail` rules of suites/frameworks.toml describe these releases.
TORCH ?= torch==2.13.0
FRAMEWORKS ?= triton==3.9.0 jax==0.10.2 paddlepaddle==3.3.1 apache-tvm==0.27.0.post1
EXTRAS ?= opencl,$(or $(CUDA),cuda),browser,safetensors

PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)

# With an NVIDIA card, the extra that suits its driver: cuda12 or cuda13. `CUDA=` installs none.
CUDA := $(if $(PYTHON),$(shell $(PYTHON) -I -S workers/backends/cuda/libcuda.py))

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Where Python may not write bytecode, every worker process would compile the package anew.
COMPILE := $(BIN)/python -m compileall -q orchestrator workers
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist worksteal

.PHONY: run test test-slow test-extras test-gpu test-wheel lint extras docs clean

run: $(VENV)/.installed $(CUDA:%=$(VENV)/.installed-%)
	$(BIN)/orchestrate run $(SUITE) $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not extras and not gpu and not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m "slow and not extras and not gpu" $(ARGS)

test-extras: extras
	$(PYTEST) -m "extras and not gpu" $(ARGS)

test-gpu: extras
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-wheel: $(VENV)/.installed-dev
	bash .ci/try-wheel $(BIN)/python

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

extras: $(VENV)/.installed-extras

# The generated files. A test fails if they are out of date.
docs: $(VENV)/.installed
	$(BIN)/orchestrate ops --markdown > docs/ops.md
	$(BIN)/orchestrate schema > docs/suite.schema.json

clean:
	rm -rf $(VENV) dist .hypothesis .*_cache

$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer is needed: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.created
	$(INSTALL) --editable .
	$(COMPILE)
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.created
	$(INSTALL) --editable ".[dev]"
	$(COMPILE)
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-cuda%: $(VENV)/.installed
	$(INSTALL) --editable ".[cuda$*]"
	@rm -f $(VENV)/.installed-cuda*
	@touch $@

$(VENV)/.installed-extras: $(VENV)/.installed-dev
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable ".[$(EXTRAS)]" $(FRAMEWORKS)
	@touch $@
