STACK ?= modern
PYTHON ?= python3
MODE ?= auto
BIN = .envs/$(STACK)/bin

# Packages in ~/.local would shadow the stack's own.
RUN = PYTHONNOUSERSITE=1 PATH="$(CURDIR)/$(BIN):$$PATH"

.PHONY: demo test test-gpu lint bench env

demo: env
	@$(RUN) python tools/make_demo_data.py --only images
	@$(RUN) python tools/demo.py $(MODE)

test: env
	$(RUN) OMP_NUM_THREADS=1 python -m pytest -n 2 --dist loadfile -m 'not gpu' $(PYTEST_ARGS)

test-gpu: env
	$(RUN) python tools/gpu_report.py $(PYTEST_ARGS)

# The linters are installed with the modern stack only.
lint: override STACK := modern
lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

bench: env
	$(RUN) python tools/benchmarks/peers.py
	$(RUN) python tools/benchmarks/accuracy.py --plot docs/images/accuracy.png
	$(RUN) OMP_NUM_THREADS=1 python tools/benchmarks/memory.py
	$(RUN) python tools/benchmarks/probe_cost.py
	$(RUN) OMP_NUM_THREADS=1 python tools/benchmarks/plans.py
	$(RUN) python tools/benchmarks/reproduction.py
	$(RUN) python tools/audit_recipes.py
	$(RUN) python tools/audit_recipe_batches.py
	$(RUN) python tools/benchmarks/recovery_overhead.py
	$(RUN) python tools/benchmarks/resume.py
	$(RUN) python tools/audit_settings.py
	$(RUN) python tools/benchmarks/video/speed.py
	$(RUN) python tools/benchmarks/video/scale.py
	$(RUN) python tools/benchmarks/video/nodes.py
	$(RUN) python tools/benchmarks/video/accuracy.py
	$(RUN) python tools/benchmarks/remedies.py

env:
	@$(PYTHON) tools/setup_env.py $(STACK)
