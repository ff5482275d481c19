PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
TRITON := triton==3.9.0
CPU_WHEELS := https://download.pytorch.org/whl/cpu

WORKLOADS ?= $(wildcard ../shared/bench)

.PHONY: demo test test-all lint bench bench-quick gpu-check

demo: $(VENV)/.installed
	$(BIN)/afterword demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# With a GPU, `make test` has run the Triton kernels already. Without, Triton interprets them.
test-all: test
	$(BIN)/pip install -q -e '.[dev,frameworks]'
	$(BIN)/pytest -q -n 2 --dist loadfile tests/long/test_*.py
	nvidia-smi -L >/dev/null 2>&1 || { \
		$(BIN)/pip install -q $(TRITON) && TRITON_INTERPRET=1 $(BIN)/pytest -q -n 2 tests/model/backends/test_cuda.py; }

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -B -m benchmarks.speed.cpu_steps $(if $(WORKLOADS),--folder $(WORKLOADS)) $(ARGS)

bench-quick:
	$(MAKE) bench ARGS="--parts steps --workloads reviews math --precisions auto --keep-tuning $(ARGS)"

# A GPU's machine often has its own torch and no network, so it installs only where there is none.
HAS_TORCH = $(shell $(PYTHON) -c 'import importlib.util as u; print(u.find_spec("torch") or "")')
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(if $(HAS_TORCH),$(PYTHON)))
gpu-check:
	$(if $(GPU_PYTHON),,$(MAKE) $(VENV)/.installed)
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(or $(GPU_PYTHON),$(BIN)/python) \
		-B -m benchmarks.speed.gpu_check $(ARGS)

# On Linux, PyPI's torch brings gigabytes of CUDA. With no GPU, ask for the CPU build by name:
# first where pip already looks, then at PyTorch's own index.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install -q $(TORCH); \
	else \
		$(BIN)/pip install -q $(TORCH)+cpu 2>/dev/null || \
		$(BIN)/pip install -q $(TORCH)+cpu --index-url $(CPU_WHEELS); \
	fi
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
