PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
ENGINE_PYTHON := $(VENV)/transformer-engine-python
ENGINE_KERNELS := $(VENV)/transformer-engine-kernels
PEERS := $(VENV)/peers
TOOLS ?= $(VENV)/tools
LOCK ?= constraints.txt
export PATH := $(BIN):$(PATH)
# Modules are compiled when first imported, which shortens the install.
unexport PYTHONDONTWRITEBYTECODE
# No test checks a time, so two files can run at once. Not on a GPU, where each would see the other's memory.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: lab install test test-quick test-pretend-gpu gpu-report test-oldest lint hooks site lock notebooks tables

lab: $(VENV)/installed $(ENGINE_KERNELS)/installed
	$(BIN)/gpulab lab . -- $(LAB_FLAGS)

install: $(VENV)/installed $(ENGINE_PYTHON)/installed $(ENGINE_KERNELS)/installed $(PEERS)/installed

test: install
	$(PYTEST) --nbval $(PYTEST_FLAGS)

# For use while working: no lessons, and none of the tests that conftest.py finds slow.
test-quick: install
	$(PYTEST) -m "not slow" tests $(PYTEST_FLAGS)

# The CUDA tests and the lessons, on CPU tensors that are held to a GPU's rules. For one part: PARTS=tests
PARTS ?= notebooks tests
test-pretend-gpu: install
	$(BIN)/python -m tests.pretend_gpu $(PYTEST) --nbval -m "cuda or lesson" $(PARTS) $(PYTEST_FLAGS)

# It installs nothing, so it needs no network. Without a virtual environment, it uses the machine's own Python.
gpu-report:
	@$(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) -m tools.gpu_report $(STAGES) --folder "$${FOLDER:-gpu-report}"

# The same tests, in a second environment with the oldest torch and Warp that pyproject.toml allows.
test-oldest: build/oldest.txt
	$(MAKE) test VENV=$(VENV)-oldest LOCK=$<

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

hooks: $(VENV)/installed $(TOOLS)/hooks/installed
	$(TOOLS)/hooks/bin/pre-commit install

# Each build starts afresh, since Sphinx would not check the links of a page that has not changed.
site: $(TOOLS)/site/installed
	rm -rf build/site build/doctrees build/jupyter_execute
	$(TOOLS)/site/bin/sphinx-build --quiet --fail-on-warning --conf-dir website --doctree-dir build/doctrees . build/site
	@echo "The site is in build/site. To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

# Keeps every version that still fits. To move them: make lock LOCK_FLAGS=--upgrade
lock: $(TOOLS)/lock/installed
	$(TOOLS)/lock/bin/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
		--extra test --group site --group hooks --group lock --group held \
		--no-annotate --custom-compile-command "make lock" --output-file constraints.txt $(LOCK_FLAGS)

# Rewrite the tables of docs/benchmarks.md and docs/prediction.md from data/results.
tables: $(VENV)/installed
	$(BIN)/python -m tools.benchmark_tables
	$(BIN)/python -m tools.prediction_table

# Run lessons again and store their outputs: make notebooks LESSONS=notebooks/03_ball_query.ipynb
LESSONS ?= notebooks/*.ipynb
notebooks: $(VENV)/installed $(ENGINE_KERNELS)/installed
	TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace --coalesce-streams \
		--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.skip_cells_with_tag=slider $(LESSONS)

$(VENV)/installed: pyproject.toml $(LOCK)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpulab needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile -c $(LOCK) -e ".[test]"
	touch $@

# Transformer Engine's Python without its kernels, where no import finds it: see tests/engine_on_cpu.py.
$(ENGINE_PYTHON)/installed: $(LOCK) | $(VENV)/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-compile --no-deps -c $(LOCK) --target $(@D) transformer_engine
	touch $@

# The wheel that holds its kernels (280 MB), for lesson 5. Only lockstep looks there: see gpulab/lockstep/engine/source.py.
$(ENGINE_KERNELS)/installed: $(LOCK) | $(VENV)/installed
	rm -rf $(@D)
	mkdir $(@D)
ifeq ($(shell uname),Linux) # there is no other wheel
	$(BIN)/python -m pip install --no-compile --no-deps --target $(@D) \
		transformer_engine_cu13==$$(sed -n 's/^transformer-engine==//p' $(LOCK))
endif
	touch $@

# The libraries that we test and time our layers beside, where nothing else finds them: see tests/peers/view.py.
$(PEERS)/installed: tests/peers/requirements.txt | $(VENV)/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-compile --no-deps -r $< --target $(@D)
	touch $@

# One of pyproject.toml's dependency groups. pip has known them since 25.1.
$(TOOLS)/%/installed: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --no-compile -c $(LOCK) --group $*
	touch $@

# The lock, with torch and Warp at their floors, and without the packages whose versions torch sets.
build/oldest.txt: pyproject.toml constraints.txt
	mkdir -p $(@D)
	grep -vE '^(torch==|warp-lang==|triton==|nvidia-|cuda-)' constraints.txt >$@
	grep -oE '(torch|warp-lang)>=[0-9.]+' pyproject.toml | sed 's/>=/==/' >>$@
