PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.with-base
	$(BIN)/cl-theory gaussian --out results/gaussian

test: .venv/.with-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.with-bench
	for script in benchmarks/[!_]*.py; do $(BIN)/python $$script || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.with-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
