# Not 3.15, for which lingua has no build.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install quickstart test benchmark

install: .venv/installed

quickstart: install
	$(BIN)/searchtune quickstart --out runs/quickstart

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest --numprocesses 2 --dist loadfile

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/rl_step.py

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c '' || { echo "$(PYTHON) was not found. Install it with 'uv python install $(VERSION)' or" \
		"'pyenv install $(VERSION)', or run 'pip install .' on any Python from 3.12."; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@
