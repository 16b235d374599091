# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
PYTEST_ARGS ?=
RUN = $(VENV)/bin/python
PYTEST = OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n auto --maxprocesses 8 --dist worksteal
# What runs a second time without the eager shortcut and the direct launcher.
CORE = tests/test_coverage.py tests/test_nn.py tests/ops/test_convolutions.py tests/ops/test_causal.py

# pip compiles nothing, so Python must keep the bytecode of what is used, or each process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint fuzz mutants test-versions versions

demo: $(VENV)/has-package
	$(RUN) -m convops demo

test: $(VENV)/has-tests
	HF_HUB_OFFLINE=1 $(PYTEST) -m 'not slow' $(PYTEST_ARGS)
	CONVOPS_PLAIN=1 $(PYTEST) -m 'not slow' -k 'not emulated' $(CORE)

test-all: test
	$(PYTEST) -m slow $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# The long form of tests/ops/test_properties.py.
fuzz: $(VENV)/has-tests
	$(RUN) -m tests.fuzz.run $(FUZZ_ARGS)

# Plants faults in a copy of the package, one at a time, and requires the suite to catch each.
mutants: $(VENV)/has-tests
	$(RUN) -m tests.mutants

# The oldest supported torch, and the newest release. That is asked for by its number, because a constraint
# or another package's pin would otherwise have pip settle for an older one without a word.
NEWEST = $(or $(shell $(PYTHON) -m pip index versions torch | sed -n '1s/^torch (\([0-9.]*\).*)$$/\1/p'),$(error pip names no release of torch))

test-versions:
	@status=0; for version in 2.11.0 $(NEWEST); do \
	  $(MAKE) -k test-all versions VENV=.venv-$$version TORCH=torch==$$version || status=1; \
	done; exit $$status

versions: $(VENV)/has-package
	@$(RUN) -c 'from convops.tools import machine; print(machine.versions())'

$(VENV)/has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -q --no-compile $(TORCH) -e .
	touch $@

$(VENV)/has-tests: $(VENV)/has-package
	$(RUN) -m pip install -q --no-compile $(TORCH) -e '.[test,models]'
	touch $@

$(VENV)/has-lint: $(VENV)/has-package
	$(RUN) -m pip install -q --no-compile -e '.[lint]'
	touch $@
