STACK ?= modern
PYTHON ?= python3
MODE ?= auto
BIN = .envs/$(STACK)/bin

# Packages in ~/.local would shadow the stack's own. Much of a stack comes without bytecode, and
# compiling it anew would double the start of each process.
RUN = PYTHONNOUSERSITE=1 PYTHONDONTWRITEBYTECODE= PATH="$(CURDIR)/$(BIN):$$PATH"

# The other stacks run what depends on a library's version. `tests.classic=tests` runs everything.
VERSIONED = tests/contract tests/test_compat.py tests/test_stored_data.py tests/engine tests/state \
	tests/step/test_lockstep.py tests/resume/test_record.py tests/resume/test_skip.py \
	tests/recovery/test_ranks.py tests/faults/test_contract.py tests/faults/test_loading.py \
	tests/loading/test_parts.py tests/video/pipeline/test_samples.py

# What the forks and a new torch break first: ranks, checkpoints and resuming.
tests.latest = $(VERSIONED) tests/resume/test_decisions.py tests/faults/test_checkpoints.py \
	tests/faults/test_resumed_state.py tests/batch/test_scripted.py \
	tests/integration/test_ranks.py tests/recovery/test_replay.py tests/video/test_hook.py

# What an old torch or NumPy does differently, and what only that stack has: mmpose and mim.
tests.classic = $(VERSIONED) tests/test_examples.py tests/test_packaging.py tests/memory \
	tests/step/test_remedies.py tests/schedulers/test_in_runner.py tests/loading/test_kernels.py \
	tests/loading/test_same_samples.py tests/loading/test_transfer.py \
	tests/integration/test_other_toolboxes.py
tests.cuda = $(shell grep -rl --include='test_*.py' pytest.mark.gpu tests | sort)

# For a run before each commit: no toolbox's model, no second rank and no real memory limit.
QUICK = tests/core tests/state tests/step tests/engine tests/contract tests/test_docs.py \
	tests/test_stored_data.py tests/batch/test_recipe_modes.py tests/batch/test_options.py \
	tests/recovery/test_exact.py tests/schedulers/test_curves.py tests/video/test_parts.py

PYTEST = python -m pytest -n 2 --dist loadfile -rfEs --durations 10

SHELL = bash
.SHELLFLAGS = -o pipefail -c

# The timed ones want a machine with no other work. The rest run side by side.
TIMED = video-speed overhead remedies remedies-tcmalloc video-scale resume probe-cost plans \
	fault-overhead pipelines virtual-ranks workers estimate
UNTIMED = reproduction fine-tuning video-accuracy accuracy recipes recipe-batches memory \
	settings peers nodes chaos models
BENCHMARKS = $(TIMED) $(UNTIMED)
command.settings = python -u tools/audit_settings.py
command.chaos = python -u tools/benchmarks/chaos.py
command.fault-overhead = python -u tools/benchmarks/chaos.py --overhead
command.pipelines = OMP_NUM_THREADS=1 python -u tools/benchmarks/pipelines.py
command.virtual-ranks = OMP_NUM_THREADS=1 bash -c 'for each in step checks lockstep memory; \
	do python -u tools/benchmarks/virtual_ranks.py $$each || status=1; done; exit $${status:-0}'
command.models = OMP_NUM_THREADS=1 python -u -m tools.audit_models
command.workers = OMP_NUM_THREADS=1 python -u tools/benchmarks/workers.py busy
command.estimate = OMP_NUM_THREADS=1 bash -c 'python tools/make_demo_data.py >&2 \
	&& python -u tools/benchmarks/workers.py estimate'
command.peers = python -u tools/benchmarks/peers.py
command.nodes = python -u tools/benchmarks/video/nodes.py
command.video-accuracy = python -u tools/benchmarks/video/accuracy.py
command.recipes = python -u tools/audit_recipes.py
command.recipe-batches = python -u tools/audit_recipe_batches.py
command.reproduction = python -u tools/benchmarks/reproduction.py
command.fine-tuning = OMP_NUM_THREADS=1 python -u tools/benchmarks/fine_tuning/run.py
command.memory = OMP_NUM_THREADS=1 python -u tools/benchmarks/memory.py
command.accuracy = python -u tools/benchmarks/accuracy.py --plot docs/images/accuracy.png
command.overhead = python -u tools/benchmarks/recovery_overhead.py
command.remedies = python -u tools/benchmarks/remedies.py
command.remedies-tcmalloc = LD_PRELOAD=libtcmalloc_minimal.so.4 $(command.remedies)
command.resume = python -u tools/benchmarks/resume.py
command.video-scale = python -u tools/benchmarks/video/scale.py
command.video-speed = python -u tools/benchmarks/video/speed.py $(if $(CLIPS),--clips "$(CLIPS)")
command.probe-cost = python -u tools/benchmarks/probe_cost.py
command.plans = OMP_NUM_THREADS=1 python -u tools/benchmarks/plans.py

.PHONY: docs demo check test test-cuda test-gpu lint bench env

demo: env
	@$(RUN) python tools/make_demo_data.py --only images
	@$(RUN) python tools/demo.py $(MODE)

test: env
	$(RUN) OMP_NUM_THREADS=1 $(PYTEST) -m 'not gpu' $(tests.$(STACK)) $(PYTEST_ARGS)

test-cuda: override STACK := cuda
test-cuda: env
	$(RUN) OMP_NUM_THREADS=1 python -m tests.softgpu $(PYTEST) -m gpu $(tests.cuda) $(PYTEST_ARGS)

check: lint
	@$(MAKE) --no-print-directory test tests.$(STACK)='$(QUICK)'

test-gpu: env
	$(RUN) python tools/gpu_report.py $(PYTEST_ARGS)

# The linters and MkDocs are installed with the modern stack only.
lint: override STACK := modern
lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

docs: override STACK := modern
docs: env
	$(RUN) mkdocs build --strict

# One that fails or misses its target does not hold up the rest.
bench: env
	@$(MAKE) --keep-going --no-print-directory --jobs 1 $(TIMED:%=bench-%); timed=$$?; \
		$(MAKE) --keep-going --no-print-directory --jobs 2 --output-sync $(UNTIMED:%=bench-%) \
		&& exit $$timed

bench-%: env
	@mkdir -p work_dirs/benchmarks
	$(RUN) $(or $(command.$*),$(error Choose from: $(BENCHMARKS))) | tee work_dirs/benchmarks/$*.txt

env:
	@$(PYTHON) tools/setup_env.py $(STACK)
