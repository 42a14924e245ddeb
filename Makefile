# make experiment GAME=TimePilot [CONFIG=name] [POLICY=name-or-file] [WORKDIR=dir] [ARGS=flags]
# make study [CONFIG=paper]
# make audit GAME=BankHeist [VANILLA=name-or-file] [ROBUST=name-or-file]
# make robustness GAME=BankHeist [POLICY=name-or-file,other+defence]
# On a GPU or TPU host, add ACCELERATOR=cuda12, cuda13 or tpu once.

VERSION := $(shell cat .python-version)
# The tested version, or else the newest on this machine.
NAMES := python$(VERSION) $(shell seq -f python3.%g 30 -1 10) python3
PYTHON ?= $(shell for name in $(NAMES); do $$name -c '' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
BENCHMARKS ?= gradients attacks worst_case defences play agents training robust monitoring features scores main_job
BIN := $(VENV)/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile
RUNTIME := $(VENV)/.installed-$(or $(ACCELERATOR),cpu)

# Make would expand a dollar sign in a file's name, and the shell nearly anything.
quote = '$(subst ','\'',$(1))'
flag = $(if $(value $(2)),--$(1)=$(call quote,$(value $(2))))
unexport GAME CONFIG POLICY WORKDIR VANILLA ROBUST
FLAGS = $(call flag,game,GAME) $(call flag,config,CONFIG) $(call flag,workdir,WORKDIR) $(ARGS)

.PHONY: experiment study audit robustness test test-slow test-slurm lint bench check-device

experiment: $(RUNTIME)
	@$(BIN)/dialac run $(call flag,policy,POLICY) $(FLAGS)

study: $(RUNTIME)
	@$(BIN)/dialac study $(FLAGS)

audit: $(RUNTIME)
	@$(BIN)/dialac audit $(call flag,vanilla,VANILLA) $(call flag,robust,ROBUST) $(FLAGS)

robustness: $(RUNTIME)
	@$(BIN)/dialac robustness $(call flag,policy,POLICY) $(FLAGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow $(ARGS)

# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: $(VENV)/.installed-dev
	tests/slurm/with_cluster.sh $(BIN)/pytest -q tests/slurm/check_slurm.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.tables

check-device: $(RUNTIME) $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.device

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). This happens once." >&2
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.$(if $(filter-out cpu,$*),[$*])'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(VERSION)".split("."))))' || { echo 'Python $(VERSION) or later is needed. Name it with PYTHON=.' >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV)
