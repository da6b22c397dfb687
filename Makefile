# make demo     Train a small model, stock and with the fused step.       ARGS="--text FILE"
# make test     Run the C++ tests and the Python tests.                   ARGS="-k layout"
# make test-newest
#               Run the Python tests on the newest release of torch.      ARGS="-k layout"
# make install  Only build, and install into .venv.
# make wheel    Build a wheel in dist/.
# make release  Build the manylinux wheel for every torch, in dist/release. ARGS="2.11 2.12"
# make test-install
#               Install from wheel, sdist and git, and the meter alone.   ARGS="wheel sdist"
# make example  Build and run examples/cpp against the installed core.
# make lint     Check format, lint and types. `make format` mends what it can.
# make clean    Remove .venv and everything built.
#
# Each target sets up what it needs. A new .venv reuses the packages of PYTHON if that has torch.
# CMAKE_ARGS passes options to CMake, and CMAKE_PREFIX_PATH can point it at a GoogleTest.
# With nvcc on PATH, a torch without CUDA is not reused, unless TILEWAVE_KERNELS is 0 or auto.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/python
NEWEST_TORCH ?= torch
NEWEST_VENV ?= build/newest-venv

BASE_PYTHON := $(shell command -v $(PYTHON) || echo $(PYTHON))
BIN := $(VENV)/bin
# The tools in the environment come first, then those of the packages that it reuses.
export PATH := $(abspath $(BIN)):$(abspath $(VENV))/reused-bin:$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export TILEWAVE_KERNELS ?= $(if $(shell command -v nvcc),1,auto)
# The torch to build for is always that of the environment.
unexport TILEWAVE_PYTHON
# A build of the same sources in another folder then finds them in ccache.
export CCACHE_BASEDIR ?= $(CURDIR)

EXAMPLE := build/example
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile
CORE_TESTS := $(BUILD)/tests/core/tilewave_tests
CXX_SOURCES = $(shell find examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

set_up = $(BASE_PYTHON) tools/set_up_venv.py $(VENV) $(1)

# Runs pip on the package, with the C++ tests ON or OFF. Every target builds in the same folder, so
# a kernel is compiled once, and again only when its sources change.
pip = $(BIN)/python -m pip $(1) --no-build-isolation --no-deps --no-index \
	--config-settings=build-dir=$(BUILD) --config-settings=cmake.define.TILEWAVE_BUILD_TESTS=$(2) .

.PHONY: demo test test-python test-newest test-install install wheel release example lint format clean
.NOTPARALLEL:

demo:
	$(call set_up,demo)
	$(call pip,install,OFF)
	$(BIN)/tilewave demo $(ARGS)

test:
	$(call set_up,test)
	$(call pip,install,ON)
	@if [ -x $(CORE_TESTS) ]; then $(CORE_TESTS) --gtest_brief=1; fi
	$(PYTEST) $(ARGS)
	@[ -x $(CORE_TESTS) ] || echo "The C++ tests did not run: they need nvcc and GoogleTest." \
		"Install GoogleTest (libgtest-dev on Debian), or point CMAKE_PREFIX_PATH at it."

test-python:
	$(call set_up,test)
	$(call pip,install,OFF)
	$(PYTEST) $(ARGS)

# The core knows no torch, so ccache has it.
test-newest:
	[ -x $(NEWEST_VENV)/bin/pip ] || $(BASE_PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install --upgrade '$(NEWEST_TORCH)'
	$(MAKE) test-python VENV=$(NEWEST_VENV) BUILD=build/newest TILEWAVE_KERNELS=auto

test-install: wheel
	$(BIN)/python tools/try_install.py $(ARGS)

install:
	$(call set_up)
	$(call pip,install,OFF)

wheel:
	$(call set_up)
	rm -f dist/tilewave-*.whl
	$(call pip,wheel --wheel-dir=dist,OFF)

release:
	$(call set_up,release)
	$(BIN)/python tools/release.py $(ARGS)

example: install
	rm -rf $(EXAMPLE)
	cmake --install $(BUILD) --component core --prefix $(EXAMPLE)/prefix
	cmake -S examples/cpp -B $(EXAMPLE) -DCMAKE_PREFIX_PATH=$(abspath $(EXAMPLE))/prefix
	cmake --build $(EXAMPLE)
	$(EXAMPLE)/tilewave_example

lint:
	$(call set_up,demo test lint)
	clang-format --dry-run --Werror $(CXX_SOURCES)
	ruff format --check
	ruff check
	$(BIN)/python -m mypy
	$(call pip,install,ON)
	$(BIN)/python tools/clang_tidy.py $(BUILD)

format:
	$(call set_up,lint)
	clang-format -i $(CXX_SOURCES)
	ruff check --fix-only
	ruff format

clean:
	rm -rf $(VENV) build dist
