PYTHON ?= python3
BIN := .venv/bin
SAMPLES := demo/photos
IMAGES ?= $(SAMPLES)
POOL5 = $(BIN)/pool5
OUT = demo

# CUDA=12 is for a driver older than 580, or a GPU older than Turing, such as a V100. .venv remembers the choice.
CUDA ?= $(if $(wildcard .venv/cuda12),12,13)
CUDA12_TORCH ?= https://download.pytorch.org/whl/cu126

.PHONY: install demo test plain plain-install gpu

install: .venv/installed-s3

# Training's progress goes to a log, so that the output fits on two screens.
demo plain: .venv/installed-demo
	@$(BIN)/python examples/demo_photos.py $(SAMPLES)
	$(POOL5) extract --images "$(IMAGES)" --images $(SAMPLES) --store $(OUT)/store
	$(POOL5) status --store $(OUT)/store
	$(POOL5) report --store $(OUT)/store --out $(OUT)/report.html
	@$(BIN)/python examples/demo_models.py $(POOL5) $(SAMPLES) $(OUT)

# The demo again, with only what `pip install .` brings: the dev extra's packages can hide a fault in that.
plain: POOL5 = .venv/plain/bin/pool5
plain: OUT = demo/plain
plain: plain-install

plain-install: | $(BIN)/python
	rm -rf build demo/plain
	$(PYTHON) -m venv .venv/plain
	.venv/plain/bin/pip install -q .

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

# On a machine with a GPU: its tests, then every GPU figure in docs/performance.md.
gpu: .venv/installed-dev
	$(BIN)/pytest -q -m gpu
	$(BIN)/python examples/demo_photos.py $(SAMPLES)
	$(BIN)/python -m benchmarks.accuracy "$(IMAGES)"
	$(BIN)/python -m benchmarks.extract "$(IMAGES)"
	$(BIN)/python -m benchmarks.training epoch

ifeq ($(CUDA),13)
ifneq ($(wildcard .venv/cuda12),)
$(error .venv is for CUDA 12. Remove it first)
endif

.venv/installed-%: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
else ifeq ($(CUDA),12)
# No extra can take a requirement away, so pip gets setup.cfg's list with the other DALI in it.
REQUIREMENTS = import configparser; setup = configparser.ConfigParser(); setup.read("setup.cfg"); \
	print(setup["options"]["install_requires"].replace("cuda130", "cuda120"), setup["options.extras_require"]["$*"])

.venv/installed-%: setup.cfg .venv/cuda12
	$(BIN)/python -c '$(REQUIREMENTS)' > .venv/requirements.txt
	grep ^torch .venv/requirements.txt > .venv/torch.txt
	$(BIN)/pip install -q -r .venv/torch.txt --index-url $(CUDA12_TORCH)
	$(BIN)/pip install -q -r .venv/requirements.txt
	$(BIN)/pip install -q --no-deps -e .
	touch $@

# The two CUDAs' packages overwrite each other's files, so they cannot share an environment.
.venv/cuda12: | $(BIN)/python
	@if $(BIN)/pip show -q torch 2>/dev/null; then echo ".venv has another torch. Remove .venv first."; exit 1; fi
	touch $@
else
$(error CUDA must be 12 or 13)
endif

$(BIN)/python:
	$(PYTHON) -m venv .venv
