# Every target sets up what it needs. Only Python 3.11 or newer and make are assumed.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
UV := .tools/bin/uv
RUN := $(UV) run --locked --compile-bytecode --python .tools/bin/python
# These folders need more than the usual environment, and have targets of their own.
APART := deploy docs gpu learn/baselines release
SUITE := -q -n 2 --dist loadfile $(addprefix --ignore=tests/,$(APART))

.PHONY: demo notebook docs gallery gpu-report lint benchmark
.PHONY: test test-deploy test-docs test-gpu test-learn test-newest test-release test-slow

demo: $(UV)
	$(RUN) --no-dev camels-lake demo demo

notebook: $(UV)
	$(RUN) --no-dev --with jupyterlab jupyter lab queries/tutorial.ipynb

docs: $(UV)
	$(RUN) --group docs sphinx-build -q -W --keep-going -E -j 2 docs build/docs

# Redraws the figures of docs/gallery.md.
gallery: $(UV)
	$(RUN) --no-dev camels-lake demo demo/finer --particles 64
	for name in $(basename $(notdir $(wildcard queries/*.py))); do \
		$(RUN) --no-dev python queries/$$name.py demo/finer/lake --dpi 110 --overwrite \
			-o docs/images/gallery/$$name.$$(test $$name = maps && echo jpg || echo png) || exit; \
	done

test: $(UV)
	$(RUN) pytest $(SUITE) -m "not slow"

test-slow: $(UV)
	$(RUN) pytest $(SUITE) -m slow

# Both of those on another Python, with the newest of every dependency in place of uv.lock's.
test-newest: $(UV)
	$(UV) venv --quiet --clear --python $(NEWEST_PYTHON) .newest
	$(UV) pip install --quiet --compile-bytecode --python .newest/bin/python --group dev --editable .
	.newest/bin/pytest $(SUITE)

# Builds the package, installs it afresh in three ways, and runs docs/tasks.md on each.
test-release: $(UV)
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(RUN) pytest -q -n 2 --dist loadgroup tests/release

# Runs every example of the manual, and validates the reference.
test-docs: $(UV)
	$(RUN) --group docs pytest -q -n 2 --dist loadgroup tests/docs

# Runs deploy/ on real servers, which takes root and the programs that .ci/run installs.
test-deploy: $(UV)
	$(RUN) --group deploy-check python tests/deploy/isolated.py pytest -q -rsfE tests/deploy

# Compiles the GPU kernels and runs their source on the CPU. Needs Linux and g++, but no GPU.
test-gpu: $(UV)
	$(RUN) --group gpu-check pytest -q tests/gpu

# Trains every baseline, in an environment of its own. Ends with one line of scores.
test-learn: $(UV) .learn/has-torch
	UV_PROJECT_ENVIRONMENT=.learn $(UV) sync --quiet --locked --inexact --extra learn --python .tools/bin/python
	.learn/bin/pytest -q tests/docs/test_reference.py -m torch
	.learn/bin/pytest -q tests/learn/baselines

# On a machine with a GPU: the table for docs/gpu.md, then the tests that need one.
gpu-report: $(UV)
	$(RUN) --extra gpu --group gpu-check python -m benchmarks.gpu $(ARGS); table=$$?; \
		$(RUN) --extra gpu --group gpu-check pytest -q tests/gpu -m gpu && exit $$table

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

benchmark: $(UV)
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(RUN) python -m benchmarks $(ARGS)

# uv.lock leaves torch out, so that pip's own settings choose its build. Any will do.
.learn/has-torch:
	$(PYTHON) -m venv .learn
	.learn/bin/pip install --quiet --no-compile "torch==2.13.0"
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet "uv>=0.14"
