PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# pip is told not to compile, so a module is compiled when first imported. Container images often forbid
# keeping the result, and every process would then spend seconds compiling JAX again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all install-all lint docs bench gpu-check

demo: .venv/.with-base
	$(BIN)/cl-theory gaussian --out results/gaussian

test: .venv/.with-test
	$(PYTEST) -m "not slow"

test-all: .venv/.with-test
	$(PYTEST)

lint: .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.with-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --keep-going docs build/site

# torchattacks pins old packages that its attacks never import, so it comes without them.
bench: .venv/.with-bench build/adelie/.installed
	$(BIN)/pip install --quiet --no-deps torchattacks==3.5.1
	$(BIN)/python benchmarks/run.py

# It installs nothing, since a borrowed accelerator's machine often has no network.
gpu-check:
	PYTHONPATH=$(CURDIR) $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/run.py \
		--tests --quick --within 570 --out results/gpu-check

# adelie needs NumPy 1, so it has an environment of its own.
build/adelie/.installed:
	$(PYTHON) -m venv build/adelie
	build/adelie/bin/pip install --quiet adelie==1.1.52 'numpy<2'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.with-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

# All that the checks need, with Grain, PyTorch and the text extra, whose tests are otherwise skipped.
install-all: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable '.[lint,docs,test,examples]'
	touch .venv/.with-lint .venv/.with-docs .venv/.with-test

.venv/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
