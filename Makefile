PYTHON ?= python3
BIN := .venv/bin
# PyCUDA builds only with a CUDA toolkit, and is of use only with a GPU.
GPU := $(shell command -v nvcc >/dev/null 2>&1 && nvidia-smi -L 2>/dev/null | grep -q GPU && echo ,gpu)
NATIVE := $(shell find cpu cuda examples libqnet tests tools -regex '.*\.\(c\|cpp\|cu\|cuh\|h\)')
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=8
FUZZ := -runs=2000 -seed=1
PORT := 8000
# Where Emscripten is not installed, conda-forge's is fetched into build/, with its Node.
EMSCRIPTEN := $(if $(shell command -v emcmake),,micromamba run --prefix $(CURDIR)/build/emscripten)
# With ccache, all builds in a folder two levels down, pip's too, compile each source once.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
# ccache tells compilers apart by name, and pip would call this one by another.
export CXX := $(if $(filter default,$(origin CXX)),c++,$(CXX))
endif
export SKBUILD_BUILD_DIR := build/pip

# $(call build,NAME,OPTIONS) builds the CMake project in build/NAME.
build = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING $(2) && cmake --build build/$(1)

.PHONY: demo test test-lengthy test-c bench-c lint docs sanitize sanitized fuzz emulate web build/web test-web check-install

demo: .venv/installed
	$(BIN)/qnet train digits

test: .venv/installed
	$(PYTEST) -m 'not lengthy' $(ARGS)

test-lengthy: .venv/installed
	$(PYTEST) -m lengthy $(ARGS)

test-c: build/cases
	$(call build,shared,-DQNET_TESTS=ON -DBUILD_SHARED_LIBS=ON)
	$(call build,static,)
	cd build/shared && ctest --output-on-failure
	QNET_LIBRARY=$(CURDIR)/build/shared/libqnet/libqnet.so OMP_NUM_THREADS=1 \
	  $(BIN)/python -m pytest --confcutdir=tests/libqnet tests/libqnet $(ARGS)

bench-c: .venv/installed
	$(call build,shared,-DBUILD_SHARED_LIBS=ON)
	cmake --install build/shared --strip --prefix build/installed
	cmake -S examples/c -B build/example -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH=$(CURDIR)/build/installed
	cmake --build build/example
	$(BIN)/python tools/bench_c.py build/example/classify

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

docs: .venv/installed
	$(BIN)/mkdocs build

sanitize: build/cases
	$(MAKE) fuzz
	cd build/sanitized && ctest --output-on-failure
	$(BIN)/python tools/sanitize_engine.py

fuzz: sanitized build/cases
	mkdir -p build/corpus
	build/sanitized/tests/libqnet/fuzz -verbosity=0 -print_final_stats=1 -max_len=16000 -timeout=30 \
	  -artifact_prefix=build/ $(FUZZ) build/corpus build/cases/seeds

sanitized: .venv/installed
	export CC=clang CXX=clang++ && $(call build,sanitized,-DQNET_SANITIZE=ON -DQNET_TESTS=ON -DQNET_PYTHON=ON \
	  -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)")

emulate: build/cases
	$(BIN)/python tools/emulate.py $(ARGS)

web: build/web
	$(PYTHON) -m http.server --bind 127.0.0.1 --directory build/web $(PORT)

build/web: $(if $(EMSCRIPTEN),build/emscripten)
	$(EMSCRIPTEN) emcmake cmake -S . -B build/wasm -G Ninja --log-level=WARNING
	$(EMSCRIPTEN) cmake --build build/wasm
	cmake --install build/wasm --component web --prefix $@
	cp examples/web/* $@

build/emscripten:
	@command -v micromamba >/dev/null || { echo "Put Emscripten or micromamba on PATH" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge emscripten=4.0.9

test-web: build/web .venv/installed
	$(EMSCRIPTEN) npx --yes --package typescript@5.9.3 tsc --project web
	QNET_TEST_WEB=1 $(EMSCRIPTEN) $(BIN)/python -m pytest --confcutdir=tests/web tests/web $(ARGS)
	QNET_TEST_RUNNER="node tests/runtime/runner.mjs" OMP_NUM_THREADS=1 $(EMSCRIPTEN) \
	  $(BIN)/python -m pytest --confcutdir=tests/runtime tests/runtime/test_kernels.py

check-install: .venv/installed
	$(BIN)/python -m pytest --noconftest tests/check_install.py $(ARGS)

build/cases: .venv/installed tests/libqnet/cases.py tests/random_graphs.py $(wildcard qnet/graph/*.py)
	$(BIN)/python -m tests.libqnet.cases $@
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qnet needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(filter cpu/%,$(NATIVE)) | $(BIN)/python
	@echo "Installing qnet into .venv. The first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev$(GPU)]'
	touch $@
