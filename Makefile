PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install -q $(PIP_FLAGS)
TORCH := torch==2.13.0
TRITON := triton==3.9.0
CPU_WHEELS := https://download.pytorch.org/whl/cpu

WORKLOADS ?= $(wildcard ../shared/bench)

.PHONY: demo test test-all test-long test-stand-ins test-kernels lint bench bench-quick gpu-wheels gpu-check

demo: $(VENV)/.installed
	$(BIN)/afterword demo

# Tests start many Pythons, which should neither compile the sources anew nor fight for the cores.
PYTEST := env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 $(BIN)/pytest -q
# These begin first, so that neither worker is left with a long file at the end.
SLOWEST := $(patsubst %,tests/long/test_%.py,processes families server_kills releases)
# These stand in for a GPU, and take minutes.
STAND_INS := tests/long/test_pretend_device.py tests/long/test_gpu_check.py

test: $(VENV)/.installed-dev
	$(PYTEST) -n 2 --dist loadfile

test-all: test test-kernels test-long test-stand-ins

test-long: $(VENV)/.installed-frameworks
	$(PYTEST) -n 2 --dist loadfile --no-loadscope-reorder \
		$(SLOWEST) $(filter-out $(SLOWEST) $(STAND_INS),$(wildcard tests/long/test_*.py))

test-stand-ins: $(VENV)/.installed-dev
	$(PYTEST) -n 2 --dist loadfile $(STAND_INS)

# With a GPU, `make test` runs the Triton kernels. Without, Triton interprets them. It gets a folder
# of its own, so that the other tests still meet a machine that lacks it.
test-kernels: $(VENV)/.installed-dev
	nvidia-smi -L >/dev/null 2>&1 || { \
		$(INSTALL) --upgrade --target $(VENV)/triton $(TRITON) && \
		PYTHONPATH=$(abspath $(VENV))/triton TRITON_INTERPRET=1 \
		$(PYTEST) tests/model/backends/test_cuda.py tests/model/backends/test_cuda_counts.py $(KERNEL_TESTS); }

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -B -m benchmarks.speed.cpu_steps $(if $(WORKLOADS),--folder $(WORKLOADS)) $(ARGS)

bench-quick:
	$(MAKE) bench ARGS="--parts steps --workloads reviews math --precisions auto --keep-tuning $(ARGS)"

gpu-wheels: $(VENV)/.installed-dev
	$(BIN)/python -B -m benchmarks.speed.gpu_wheels $(ARGS)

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
		$(INSTALL) $(TORCH); \
	else \
		$(INSTALL) $(TORCH)+cpu 2>/dev/null || \
		$(INSTALL) $(TORCH)+cpu --index-url $(CPU_WHEELS); \
	fi
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.torch
	$(INSTALL) -e '.[dev]'
	touch $@

$(VENV)/.installed-frameworks: pyproject.toml $(VENV)/.torch
	$(INSTALL) -e '.[dev,frameworks]'
	touch $@ $(VENV)/.installed-dev
