PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
ENGINE_PYTHON := $(VENV)/transformer-engine-python
PEERS := $(VENV)/peers
export PATH := $(BIN):$(PATH)
# Modules are compiled when first imported, which shortens the install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test lint notebooks host-cost tables

lab: $(VENV)/installed
	$(BIN)/gpulab lab . -- $(LAB_FLAGS)

test: $(VENV)/installed $(ENGINE_PYTHON)/installed $(PEERS)/installed
	$(BIN)/pytest --nbval --nbval-current-env --nbval-cell-timeout 600 $(PYTEST_FLAGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# What LayerNorm's wrapper costs the host, beside Transformer Engine's own module. Needs no GPU.
host-cost: $(VENV)/installed $(ENGINE_PYTHON)/installed
	$(BIN)/python -m gpulab.benchmarks.host_cost

# Rewrite the tables of docs/benchmarks.md from data/results.
tables: $(VENV)/installed
	$(BIN)/python -m gpulab.benchmarks.tables

# Run lessons again and store their outputs: make notebooks LESSONS=notebooks/03_ball_query.ipynb
LESSONS ?= notebooks/*.ipynb
notebooks: $(VENV)/installed
	TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace --coalesce-streams \
		--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.skip_cells_with_tag=slider $(LESSONS)

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpulab needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e ".[test]"
	touch $@

# Transformer Engine's Python without its kernels, where no import finds it: see gpulab/benchmarks/engine_on_cpu.py.
$(ENGINE_PYTHON)/installed: constraints.txt | $(VENV)/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-compile --no-deps -c constraints.txt --target $(@D) transformer_engine
	touch $@

# The libraries that the tests run our layers in, where only those tests find them: see tests/peers/view.py.
$(PEERS)/installed: tests/peers/requirements.txt | $(VENV)/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-compile --no-deps -r $< --target $(@D)
	touch $@
