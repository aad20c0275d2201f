# Needs Python 3.11 or later and make. The first target that you run makes .venv.
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
PACKAGING := pyproject.toml hatch.toml constraints.txt

.PHONY: demo test test-full eval lint reference constraints

demo: .venv/.base
	@$(BIN)/dd-harness demo $(ARGS)

test: .venv/.test
	$(BIN)/pytest -n 3 --dist loadfile -m "not full" $(ARGS)

test-full: .venv/.full
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

eval: .venv/.base
	$(BIN)/python scripts/run_evals.py $(ARGS)
	$(BIN)/dd-harness characterize --dir evals/golden

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/.base
	$(BIN)/python scripts/write_reference.py > docs/reference.md

constraints: | .venv/.made
	$(BIN)/python scripts/pin_versions.py

# Debian's Python lacks ensurepip until python3-venv is installed; a pip outside can stand in.
.venv/.made:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/python"; exit 2; }
	@$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --without-pip .venv && \
		$(PYTHON) -m pip --python $(BIN)/python install --quiet pip; }
	@touch $@

.venv/.base: $(PACKAGING) | .venv/.made
	@echo "Installing dd-harness into .venv"
	@$(PIP) install --quiet -c constraints.txt -e .
	@touch $@

.venv/.test: $(PACKAGING) | .venv/.made
	@echo "Installing dd-harness and its test tools into .venv"
	@$(PIP) install --quiet -c constraints.txt -e '.[test]'
	@touch .venv/.base $@

.venv/.full: .venv/.test
	@echo "Installing the claims extra, with PyTorch, into .venv"
	@$(PIP) install --quiet -c constraints.txt -e '.[claims]'
	@touch $@
