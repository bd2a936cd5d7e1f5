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
CHEAP_ROWS := FastAblation 'Mean attention' 'Shared words' 'Linear map'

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
	$(BIN)/python -m benchmarks.sst2
	$(BIN)/python -m benchmarks.texts
	$(BIN)/python -m benchmarks.text_functions
	$(BIN)/python -m benchmarks.text_models
	$(BIN)/python -m benchmarks.language
	$(BIN)/python -m benchmarks.language --data natural_questions --count 30 --rows $(CHEAP_ROWS) 'Leave one out'
	$(BIN)/python -m benchmarks.language --data hotpotqa --count 15 --rows $(CHEAP_ROWS)
	$(BIN)/python -m benchmarks.language --model flan_t5 --count 30 --rows $(CHEAP_ROWS) 'Leave one out'
	$(BIN)/python -m benchmarks.language.peak_memory
	$(BIN)/python -m benchmarks.vision
	$(BIN)/python -m benchmarks.tabular
	$(BIN)/python -m benchmarks.retraining
	$(BIN)/python -m benchmarks.cost
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.fit_time
	$(BIN)/python -m benchmarks.html_page
	$(BIN)/python -m benchmarks.shapley
	$(BIN)/python -m benchmarks.readouts
	$(BIN)/python -m benchmarks.papers --again
	$(BIN)/python -m nltk.downloader wordnet
	$(BIN)/python -m benchmarks.papers.words
	$(BIN)/python -m benchmarks.shortcuts --again
	$(BIN)/python -m benchmarks.movies --again
	$(BIN)/python -m benchmarks.interlocking --again
	$(BIN)/python -m benchmarks.stability
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.plots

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
