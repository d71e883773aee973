PYTHON ?= python3
BIN := .venv/bin
# The pinned versions have no wheels for Python 3.15, so pip would compile them there.
PINS = $(shell $(BIN)/python -c 'import sys; print("-c constraints.txt" * (sys.version_info < (3, 15)))')
INSTALL = $(BIN)/python -m pip install --quiet --prefer-binary $(PINS) --editable

.PHONY: report test lint benchmark

report: .venv/.installed
	$(BIN)/compare report --out out/report $(if $(filter no,$(CRACKWORLD_STORM)),--engine sweep)

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev,dask,rl]'
	touch $@ .venv/.installed
