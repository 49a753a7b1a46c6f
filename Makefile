# Each target installs what it needs into $(VENV), at the versions in requirements.lock.
PYTHON ?= $(eval PYTHON := $(shell $(NEWEST_PYTHON)))$(PYTHON)
VENV ?= .venv
TPU_VENV ?= .venv-tpu
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin
BUILT_FROM := pyproject.toml setup.py $(wildcard src/slicewise/native/*.h src/slicewise/native/*.cc)
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock --editable

# The newest supported Python on PATH or in pyenv that runs, can make a venv and has the modules
# that a build may lack. An older one gets an older JAX, which is much slower.
SUITS := import bz2, ctypes, ensurepip, lzma, ssl, sys, sysconfig, venv; \
	sys.exit(sys.version_info[1] != int(sys.argv[1]) or sysconfig.get_config_var("Py_GIL_DISABLED") == 1)
NEWEST_PYTHON = pyenv=$${PYENV_ROOT:-$$(pyenv root 2>/dev/null || echo ~/.pyenv)}; IFS=:; \
	for minor in 13 12 11; do \
		for folder in $$PATH "$$pyenv"/versions/3.$$minor*/bin; do \
			for python in "$$folder/python3.$$minor" "$$folder/python3"; do \
				"$$python" -c '$(SUITS)' $$minor >/dev/null 2>&1 && echo "'$$python'" && exit; \
			done; \
		done; \
	done; echo python3

.PHONY: install train test test-slow test-tpu test-cuda test-gpu lint benchmark benchmark-gpu lock

install: $(VENV)/.installed

# The speedrun recipe, unless ARGS starts with a config of its own, or names a model or an earlier run.
OWN_CONFIG = $(if $(findstring =,$(firstword $(ARGS))),,$(filter-out -%,$(firstword $(ARGS))))
OWN_MODEL = $(filter model.load=% model.preset=%,$(ARGS))
OWN_RUN = $(wildcard $(patsubst run.dir=%,%/config.yaml,$(filter run.dir=%,$(ARGS))))
train: install
	$(BIN)/slicewise train $(if $(OWN_CONFIG)$(OWN_MODEL)$(OWN_RUN),,speedrun) $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "slow and not tpu and not cuda" $(ARGS)

test-tpu:
	$(MAKE) VENV=$(TPU_VENV) $(TPU_VENV)/.installed-dev $(TPU_VENV)/.installed-tpu
	$(TPU_VENV)/bin/pytest -q -n 2 -m tpu $(ARGS)

test-cuda:
	$(MAKE) VENV=$(CUDA_VENV) $(CUDA_VENV)/.compiles-for-gpus
	$(CUDA_VENV)/bin/pytest -q -n 2 --dist worksteal -m cuda tests/cli $(ARGS)

test-gpu: $(VENV)/.installed-dev $(VENV)/.installed-cuda
	$(BIN)/pytest -q --gpu -m gpu tests/ops tests/training $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-oracles
	$(BIN)/python benchmarks/train_speed.py $(ARGS)

benchmark-gpu: $(VENV)/.installed-cuda $(VENV)/.installed-oracles
	$(BIN)/python benchmarks/gpu_speed.py $(ARGS)

lock: install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate --output-file requirements.lock pyproject.toml

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Slicewise needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILT_FROM) requirements.lock | $(BIN)/python
	@echo "Installing into $(VENV); the first time takes a minute or two"
	$(INSTALL) .
	@touch $@

# The GPU compiler needs an older JAX than the lock file has. A later cuDNN refuses its account of a GPU.
$(VENV)/.compiles-for-gpus: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev,cuda-compiler]' 'nvidia-cudnn-cu13==9.24.*' nvidia-cuda-nvrtc
	@touch $@

# `make .venv/.installed-tpu` adds the `tpu` extra, and so on.
$(VENV)/.installed-%: $(BUILT_FROM) requirements.lock | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@
