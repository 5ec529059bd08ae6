PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu bench

demo: $(VENV)/.base
	$(BIN)/python agents/demo.py

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadfile

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -rs --gpu

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

# torch goes first, at the pinned version, so that no other package picks a build for it.
$(VENV)/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable ".[$*]"
	touch $@
