# Every target sets up what it needs. Only Python 3.11 or newer and make are assumed.
PYTHON ?= python3
UV := .tools/bin/uv
RUN := $(UV) run --locked

.PHONY: demo test lint benchmark

demo: $(UV)
	$(RUN) --no-dev camels-lake demo demo

test: $(UV)
	$(RUN) pytest -q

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
