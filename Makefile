# Every target sets up what it needs in .venv, at the tested versions in constraints.txt.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint docs benchmarks

demo: $(VENV)/installed
	$(BIN)/captum-amortized demo

test: $(VENV)/installed-test
	$(BIN)/python -m pytest

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(VENV)/installed-docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs docs/_build

benchmarks: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks.sst2
	$(BIN)/python -m benchmarks.texts
	$(BIN)/python -m benchmarks.vision
	$(BIN)/python -m benchmarks.tabular
	$(BIN)/python -m benchmarks.retraining
	$(BIN)/python -m benchmarks.cost
	$(BIN)/python -m benchmarks.budgets
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.shapley
	$(BIN)/python -m benchmarks.papers
	$(BIN)/python -m nltk.downloader wordnet
	$(BIN)/python -m benchmarks.papers.words
	$(BIN)/python -m benchmarks.shortcuts
	$(BIN)/python -m benchmarks.movies
	$(BIN)/python -m benchmarks.interlocking
	$(BIN)/python -m benchmarks.stability
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.plots

$(VENV)/installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(INSTALL) '.[$*]'
	touch $@
