PYTHON ?= python3
VENV ?= .venv
LOWEST ?= .venv-lowest
BUFFERS ?= .venv-buffers
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo docs test test-buffers test-lowest test-gpu bench

demo: $(VENV)/.base
	$(BIN)/python agents/demo.py

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# Its tests include a strict build of the manual's site.
test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -rs --gpu

# The install without torch, as docs/installing.md gives it.
test-buffers:
	$(PYTHON) -m venv --clear $(BUFFERS)
	$(BUFFERS)/bin/pip install --quiet "filelock>=3.30" "gymnasium>=1.2.2" "numba>=0.61,<0.69" "numpy>=2.0" "zstandard[cffi]>=0.23,<0.27"
	$(BUFFERS)/bin/pip install --quiet --no-deps .
	$(BUFFERS)/bin/python -I tests/only_buffers.py

# The tests on the oldest versions that pyproject.toml admits. Torch alone is a download of 3 GB.
test-lowest:
	test -x $(LOWEST)/bin/pip || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python tests/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable ".[dev]"
	NUMBA_CACHE_DIR=$(LOWEST)/kernels $(LOWEST)/bin/pytest -q $(TESTS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

# torch goes first, at the pinned version, so that no other package picks a build for it.
$(VENV)/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable ".[$*]"
	touch $@
