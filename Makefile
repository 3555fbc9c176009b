STACK ?= modern
PYTHON ?= python3
BIN := .envs/$(STACK)/bin

# Packages in ~/.local would shadow the stack's own.
RUN := PYTHONNOUSERSITE=1 PATH="$(CURDIR)/$(BIN):$$PATH"

.PHONY: env lint test

env:
	@$(PYTHON) tools/setup_env.py $(STACK)

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

test: env
	$(RUN) OMP_NUM_THREADS=1 python -m pytest -n 2 $(PYTEST_ARGS)
