PYTHON ?= python3
# Installed first, so that you can pick the build: make demo TORCH="torch --index-url ..."
# Python 3.15 has no torch 2.13, and gets the newest.
TORCH ?= "torch==2.13.0; python_version < '3.15'"
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install extras demo test test-slow test-wheel test-gpu gpu-kit lint format bench reproduce docs

install: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

extras: $(READY)
	$(BIN)/pip install --quiet --editable ".[flower-datasets,lora,onnx,tensorboard,tuning]"

demo: $(READY)
	$(BIN)/fedsim compare experiments/digits.toml --epsilon 1,3,8 --seeds 3 --no-run-reports

test: $(READY)
	$(BIN)/pytest --numprocesses 2 -m "not deployment and not ranks and not slow and not wheel"

# More workers than two cores, since a deployment's tests spend much of their time waiting.
test-slow: $(READY)
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "deployment or ranks or slow"

test-wheel: export FEDSIM_TEST_PYTHON = $(PYTHON)
test-wheel: export FEDSIM_TEST_TORCH = $(TORCH)
test-wheel: $(READY)
	$(BIN)/pytest tests/test_wheel.py

test-gpu: $(READY)
	$(BIN)/python -m tools.gpu.check $(OPTIONS)

gpu-kit: $(READY)
	$(BIN)/python -m tools.gpu.gather $(OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(READY)
	$(BIN)/python -m experiments.benchmarks $(OPTIONS)

reproduce: $(READY)
	$(BIN)/python -m experiments.papers $(OPTIONS)

docs: $(READY)
	$(BIN)/python -m tools.docs $(OPTIONS)
