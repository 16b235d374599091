# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
PYTEST_ARGS ?=
RUN = $(VENV)/bin/python

.PHONY: demo test lint fuzz mutants test-versions

demo: $(VENV)/has-package
	$(RUN) -m convops demo

test: $(VENV)/has-tests
	OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# The long form of tests/test_properties.py.
fuzz: $(VENV)/has-tests
	$(RUN) -m tests.fuzz.run $(FUZZ_ARGS)

# Plants faults in a copy of the package, one at a time, and requires the suite to catch each.
mutants: $(VENV)/has-tests
	$(RUN) -m tests.mutants

# The oldest supported torch, and the newest release.
test-versions:
	$(MAKE) test VENV=.venv-oldest TORCH='torch==2.11.*'
	$(MAKE) test VENV=.venv-newest TORCH='--upgrade torch'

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
