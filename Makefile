PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Or, where PYTHONDONTWRITEBYTECODE is set, each program that is started compiles the source anew.
COMPILE := @$(BIN)/python -m compileall -q src

.PHONY: run test lint peers bench

# make run ARGS="mcp.json --port 8000"
run: $(VENV)/installed
	@$(BIN)/mcpyard serve $(ARGS)

# make test ALL=1 also runs the slow tests.
test: $(VENV)/installed-dev
	$(COMPILE)
	$(BIN)/pytest -n 3 --dist loadfile $(if $(ALL),,-m "not slow") $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The published servers, clients and suites that some tests and the benchmarks run against.
peers:
	PYTHON=$(PYTHON) tests/peers/install
	PYTHON=$(PYTHON) tests/agent/install
	tests/editors/install

bench: $(VENV)/installed
	PYTHON=$(PYTHON) tests/peers/install
	$(COMPILE)
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing mcpyard into $(VENV) ..."
	@$(PIP) -e .
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing mcpyard and its development tools into $(VENV) ..."
	@$(PIP) -e '.[all,dev]'
	@touch $@ $(VENV)/installed
