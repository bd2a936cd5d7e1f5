# Every target sets up what it needs in .venv, at the tested versions in constraints.txt.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := build/oldest
# A process for each core, with one thread each: the tests' models are too small for more.
PYTEST := -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable
CHECK_VERSION := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
OLD_PYTHON := This needs Python 3.11 or newer, and $(PYTHON) is older or missing. \
    Install a newer one and name it, as in: make demo PYTHON=python3.12
OLD_VENV := This needs Python 3.11 or newer, and $(VENV) has an older one. Delete it and try again.
DEVICE ?= auto

.PHONY: demo install test test-quick test-oldest lint docs package benchmarks python

demo: $(VENV)/installed
	$(BIN)/captum-amortized demo --device $(DEVICE)

# One call of pip is much faster than one for each extra.
install: python
	$(INSTALL) '.[test,lint,docs]'
	touch $(VENV)/installed $(VENV)/installed-test $(VENV)/installed-lint $(VENV)/installed-docs

test test-quick test-oldest: export OMP_NUM_THREADS = 1

test: $(VENV)/installed-test
	$(BIN)/python $(PYTEST)

test-quick: $(VENV)/installed-test
	$(BIN)/python $(PYTEST) -m quick

# Each lower bound of setup.cfg becomes a pin: torch>=2.4 is torch==2.4.*.
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	sed -n 's/^  *\(.*\)>=\(.*\)/\1==\2.*/p' setup.cfg >$(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable '.[test]'
	$(OLDEST)/bin/python $(PYTEST)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(VENV)/installed-docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs docs/_build/html

package:
	PYTHON=$(PYTHON) .ci/package

benchmarks: $(VENV)/installed-benchmarks
	$(BIN)/python -m nltk.downloader wordnet
	$(BIN)/python -m benchmarks all --again
	$(BIN)/python -m benchmarks tables
	$(BIN)/python -m benchmarks plot

python:
	@test -x $(BIN)/python || $(PYTHON) $(CHECK_VERSION) || { echo '$(OLD_PYTHON)' >&2; exit 1; }
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python $(CHECK_VERSION) || { echo '$(OLD_VENV)' >&2; exit 1; }

$(VENV)/installed: setup.cfg constraints.txt | python
	$(INSTALL) .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(INSTALL) '.[$*]'
	touch $@
