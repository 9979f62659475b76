# Each target installs what it needs into .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -rfEs --numprocesses 2 --dist loadgroup --no-loadscope-reorder
# The tests normally compile the kernels with bounds checks. These run once more without, as the kernels are shipped.
SHIPPED_TESTS = tests/contract/test_pins.py tests/kernels
MINIMUM_VENV ?= build/minimum-venv
MINIMUM_INSTALL = $(MINIMUM_VENV)/bin/python -m pip install --quiet --requirement $(MINIMUM_VENV)/requirements.txt
# These use every dependency. Choose others with MINIMUM_TESTS="tests/engine tests/search".
MINIMUM_TESTS ?= tests/cli tests/export tests/integration/cluster/test_cluster.py tests/integration/urls \
	tests/jobs/test_job_file.py tests/learners/experts tests/readers tests/report tests/runtime tests/store

.PHONY: demo test test-slow test-shipped test-all test-minimum check docs

demo: $(VENV)/.installed-base
	$(BIN)/daskforest demo

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m slow

test-shipped: $(VENV)/.installed-test
	NUMBA_BOUNDSCHECK=0 $(PYTEST) $(SHIPPED_TESTS) -m "not slow"

test-all: test test-slow test-shipped

# Needs Python 3.11, the minimum, as some of these versions have no wheels for later ones.
test-minimum: BIN = $(MINIMUM_VENV)/bin
test-minimum: $(MINIMUM_VENV)/.installed
	$(PYTEST) $(MINIMUM_TESTS)

check: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/mkdocs.yml explains why it is read from standard input.
docs: $(VENV)/.installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --config-file - < docs/mkdocs.yml

$(VENV)/pyvenv.cfg:
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'daskforest needs Python 3.11 or newer')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-base: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Installs the extra that the stem names.
$(VENV)/.installed-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# The minimum versions go first, or pip backtracks through boto3 and aiobotocore for many minutes.
$(MINIMUM_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(MINIMUM_VENV)
	$(PYTHON) tests/minimum_versions.py > $(MINIMUM_VENV)/requirements.txt
	$(MINIMUM_INSTALL)
	$(MINIMUM_INSTALL) --editable ".[test-base]"
	touch $@
