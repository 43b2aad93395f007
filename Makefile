PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test slow seeds fuzz lint examples docs generated benchmarks suite atari floors wheel peers jax-peers gpu gpu-check

demo: $(VENV)/.core
	$(BIN)/fastrl train bootdqn --env Fruit-v0 --target-return 0.95

test: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist loadgroup -p no:benchmark -m "not slow and not gpu_check"

# The tests that start other processes, export or trace graphs, or train every agent at length.
slow: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist loadgroup -p no:benchmark -m "slow and not gpu_check"

# The tests that learn, on ten seeds each. CPUs round differently, which has the effect of another seed.
seeds: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 -p no:benchmark -m learns --seeds 10

# Compares compiled envs that hypothesis writes with plain Python, at about a program a second.
PROGRAMS ?= 2000
SEED ?= 0
fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.envs.fuzz $(PROGRAMS) $(SEED)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

examples: $(VENV)/.dev
	.ci/examples $(BIN)/python

# Runs the Python of the manual, and runs or parses its commands.
docs: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 -p no:benchmark tests/manual/check.py

# Writes the typed keywords of train, docs/reference.md, and the tables of benchmarks with their marks of older code.
# Run it after changing an option or a public docstring.
generated: $(VENV)/.dev
	$(BIN)/python -m tests.test_keywords
	$(BIN)/python -m tests.manual.reference
	$(BIN)/python -m benchmarks

# Measures the quick tables, in about 45 minutes. It can be stopped and continued. To choose: make benchmarks TABLES=peers
TABLES ?= quick
benchmarks: $(VENV)/.peers .venv-jax/.installed
	$(BIN)/python -m benchmarks $(TABLES)

# It can be stopped and continued. To choose rows: make suite ROWS="--agents ppo --tasks Hopper"
suite: $(VENV)/.dev
	$(BIN)/python -m benchmarks.suite $(ROWS)

# It can be stopped and continued. To add the time to a score: make atari STUDIES="atari pong"
# To choose the device, the time of each run and the preset: make atari DEVICE=cuda SECONDS=600 PRESET=wide
atari: $(VENV)/.dev $(VENV)/.ale
	$(BIN)/python -m benchmarks.atari $(STUDIES) $(DEVICE:%=--device %) $(SECONDS:%=--seconds %) $(PRESET:%=--preset %)

# The tests again, in an environment with the oldest version of each dependency that pyproject.toml allows.
FLOORS ?= .venv-floors
floors: $(FLOORS)/.installed
	OMP_WAIT_POLICY=passive $(FLOORS)/bin/pytest -q --numprocesses 2 --dist loadgroup -p no:benchmark -m "not gpu_check"
$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	sed -nE '/^requires/d; s/.*"([a-z0-9-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' $< >$(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --constraint $(FLOORS)/floors.txt --editable ".[dev]"
	touch $@

wheel: $(VENV)/.dev
	.ci/wheel $(BIN)/python

peers: $(VENV)/.peers

# The JAX peers pin other versions of their dependencies, so they get an environment of their own.
jax-peers: .venv-jax/.installed
.venv-jax/.installed: benchmarks/peers/requirements-jax.txt
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python -m pip install --quiet --requirement $<
	touch $@

# All that can be checked of the GPU's code without one: it assembles, and trains on an emulated card as the CPU does.
gpu-check: $(VENV)/.dev $(VENV)/.gpu-check
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist loadgroup -p no:benchmark -m gpu_check tests/gpu
	$(BIN)/python -m benchmarks.launches

# To use an environment that is already set up, with or without envpool: make gpu GPU_PYTHON=python3
# JAX_PYTHON names one with rejax, evosax and a JAX for CUDA, if that is another. Without them the peers' columns stay empty.
GPU_PYTHON ?= $(BIN)/python
gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.dev)
	$(GPU_PYTHON) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for fastrl alone, and one for each extra that has been installed.
$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
