# Every target sets up what it needs. Only Python 3.11 or newer and make are assumed.
PYTHON ?= python3
UV := .tools/bin/uv
RUN := $(UV) run --locked --compile-bytecode --python .tools/bin/python

.PHONY: demo test test-deploy test-gpu gpu-report lint benchmark

demo: $(UV)
	$(RUN) --no-dev camels-lake demo demo

test: $(UV)
	$(RUN) pytest -q --ignore tests/gpu --ignore tests/deploy

# Runs deploy/ on real servers, which takes root and the programs that .ci/run installs.
test-deploy: $(UV)
	$(RUN) --group deploy-check python tests/deploy/isolated.py pytest -q -rsfE tests/deploy

# Compiles the GPU kernels and runs their source on the processor. Needs Linux and g++, but no GPU.
test-gpu: $(UV)
	$(RUN) --group gpu-check pytest -q tests/gpu

# On a machine with a GPU: the tests that need one, then the table for docs/gpu.md.
gpu-report: $(UV)
	$(RUN) --extra gpu --group gpu-check pytest -q tests/gpu -m gpu
	$(RUN) --extra gpu python -m benchmarks.gpu $(ARGS)

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

benchmark: $(UV)
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(RUN) python -m benchmarks $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet "uv>=0.14"
