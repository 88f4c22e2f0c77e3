# Each target sets up what it needs in .venv. Pass options as in `make run ARGS="--steps 100"`.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# CUDA 13 needs driver 580 or later. With no GPU, the tests still compile kernels with NVRTC.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | sed -n '1s/^\([0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

CXX_FILES = $(shell find csrc tests -name '*.cc' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h')

comma := ,
RUN_EXTRAS := examples$(if $(CUDA),$(comma)$(CUDA))
DEVELOP_EXTRAS := lint,$(if $(CUDA),test$(comma)$(CUDA),test-without-gpu)

PYTEST := -m pytest --numprocesses=auto --maxprocesses=8 -m "not large"
MATRIX := test-oldest-jax test-newest-jax test-x64 test-strict

.PHONY: run test test-large sweep sanitize matrix $(MATRIX) notebooks lint bench clean

run: $(VENV)/.installed-$(RUN_EXTRAS)
	$(BIN)/python examples/train_gpt.py $(ARGS)

bench: $(VENV)/.installed-$(RUN_EXTRAS)
	$(BIN)/python -m benchmarks $(ARGS)

test: $(VENV)/.installed-$(DEVELOP_EXTRAS)
	$(BIN)/python $(PYTEST) $(ARGS)

# These three need a GPU.
test-large: $(VENV)/.installed-$(DEVELOP_EXTRAS)
	$(BIN)/python -m pytest -m large $(ARGS)

sweep: $(VENV)/.installed-$(DEVELOP_EXTRAS)
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=16 --maxschedchunk=1 \
	  tests/test_attention_sweep.py --long-sweep $(ARGS)

sanitize: $(VENV)/.installed-$(DEVELOP_EXTRAS)
	$(BIN)/python tests/sanitize.py $(ARGS)

matrix:
	$(MAKE) --keep-going $(MATRIX)

test-oldest-jax:
	$(MAKE) test VENV=$(VENV)/oldest-jax PINS=jax==0.10.0

# It needs Python 3.12 or later, and is ahead of what Flax supports.
test-newest-jax: NEWEST := $(VENV)/newest-jax
test-newest-jax:
	$(MAKE) VENV=$(NEWEST) $(NEWEST)/.installed-$(DEVELOP_EXTRAS)
	$(NEWEST)/bin/pip install --disable-pip-version-check --upgrade "jax[$(CUDA)]>=0.12"
	$(NEWEST)/bin/python $(PYTEST) --ignore=tests/test_flax.py -k "not frameworks.md" $(ARGS)

test-x64: $(VENV)/.installed-$(DEVELOP_EXTRAS)
	JAX_ENABLE_X64=1 $(BIN)/python $(PYTEST) $(ARGS)

# The examples, the manual's samples and the benchmarks promote implicitly, as most programs do.
test-strict: $(VENV)/.installed-$(DEVELOP_EXTRAS)
	JAX_NUMPY_DTYPE_PROMOTION=strict JAX_NUMPY_RANK_PROMOTION=raise $(BIN)/python $(PYTEST) \
	  -m "not large and not promotes" -k "not test_example and not test_docs and not benchmark" $(ARGS)

# ARGS=--inplace saves the new outputs.
notebooks: $(VENV)/.installed-notebooks,$(RUN_EXTRAS)
	$(BIN)/jupyter-execute --timeout=600 $(ARGS) notebooks/*.ipynb

lint: $(VENV)/.installed-$(DEVELOP_EXTRAS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The install is editable: only a change to the launcher or the dependencies repeats it.
$(VENV)/.installed-%: pyproject.toml CMakeLists.txt csrc/launcher.cc | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable ".[$*]" $(PINS)
	touch $@
