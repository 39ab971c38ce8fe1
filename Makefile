PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard csrc/*/*) CMakeLists.txt pyproject.toml
CXX_FILES := $(wildcard csrc/*/*.cpp csrc/*/*.h tests/native/*.cpp tests/native/*.h)
TORCH := torch==2.13.0

.PHONY: demo test test-slow lint test-native test-python format
MAKEFLAGS += --no-print-directory
# Packages are installed uncompiled, so what is imported must be cached for the next process.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/.installed
	$(BIN)/occjepa demo

test: $(VENV)/.dev
	$(MAKE) --jobs 2 --output-sync lint test-native
	$(MAKE) test-python

test-python: $(VENV)/.dev $(VENV)/triton-3.6
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# Without address randomisation, which older ThreadSanitizers cannot run under on newer kernels.
test-native: $(VENV)/.dev
	set -e; for kind in thread address,undefined; do \
	  directory=build/sanitize-$${kind%%,*}; \
	  $(BIN)/cmake -S . -B $$directory -DOCCJEPA_TESTS=ON -DOCCJEPA_STRICT=ON -DOCCJEPA_SANITIZE=$$kind; \
	  $(BIN)/cmake --build $$directory --parallel 2; \
	  $$(setarch -R true 2>/dev/null && echo setarch -R) $(BIN)/ctest --test-dir $$directory --output-on-failure; \
	done

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only -q .
	$(BIN)/ruff format -q .
	$(BIN)/clang-format -i $(CXX_FILES)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH)
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(NATIVE)
	$(BIN)/pip install -q -e .
	touch $@

# The version that comes with torch 2.11, beside the newer one.
$(VENV)/triton-3.6: | $(VENV)/.torch
	$(BIN)/pip install -q --no-compile --no-deps --target $@ triton==3.6.0

$(VENV)/.dev: $(VENV)/.torch $(NATIVE)
	$(BIN)/pip install -q --no-compile -e '.[dev]' $(TORCH) -Ccmake.define.OCCJEPA_STRICT=ON
	touch $@ $(VENV)/.installed
