# Each target does its own set-up, in a virtual environment inside the checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip --disable-pip-version-check
# A process for each core, with one thread each. The tests of threading set their own number.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile
KERNEL_SOURCES := CMakeLists.txt $(wildcard cmake/* csrc/*.* csrc/*/*.* csrc/*/*/*.*)

.PHONY: demo test test-slow test-all lint test-torch-sparse test-sanitizers test-neon test-install \
	test-floors test-windows build-macos test-triton test-gpu rehearse-gpu gpu-build gpu-test-triton \
	gpu-test-others gpu-sources benchmark

demo: $(VENV)/package.stamp
	$(BIN)/python examples/prune_finetune.py configs/digits.yaml

test: $(VENV)/dev.stamp
	$(PYTEST) -m "not slow" $(ARGS)

# The rest of the suite: wide sweeps, and tests that start new processes.
test-slow: $(VENV)/dev.stamp
	$(PYTEST) -m slow $(ARGS)

# Both in one run, which collects the tests and makes their shared fixtures only once.
test-all: $(VENV)/dev.stamp
	$(PYTEST) $(ARGS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/torch-sparse.stamp: $(VENV)/dev.stamp scripts/install_torch_sparse.py
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python scripts/install_torch_sparse.py $(FROM_SOURCES)
	touch $@

test-torch-sparse: $(VENV)/torch-sparse.stamp
	$(PYTEST) tests/contract --backends torch_sparse --as-gpu
	$(PYTEST) tests/contract/test_torch_sparse.py tests/contract/test_layer_kinds.py \
		--backends torch_sparse

# The Triton kernels without a GPU: interpreted on the CPU, and compiled for two architectures.
# CAPABILITY=90 compiles for that one alone.
test-triton: $(VENV)/dev.stamp
	TRITON_INTERPRET=1 $(PYTEST) tests/contract --dist worksteal --backends triton -k triton
	$(BIN)/python scripts/compile_triton_kernels.py $(addprefix --capabilities ,$(CAPABILITY))

# This checks the packaging, so the kernels get the optimisation that compiles soonest.
test-install: $(VENV)/dev.stamp
	SKBUILD_CMAKE_DEFINE=CMAKE_CXX_FLAGS_RELEASE=-O1 $(BIN)/python scripts/check_install.py $(ARGS)

FLOOR_TESTS := core checkpoint released functional/test_transforms.py nn/test_every_kind.py \
	pruning/test_pruner.py ops/test_mps_without_a_mac.py cli/test_commands.py cli/test_data.py \
	cli/test_sentence_transformers.py integrations/test_onnx.py integrations/hf/test_trainer.py \
	integrations/loops/test_lightning.py integrations/loops/test_accelerate.py

# The package is installed by copying its editable install, which spares compiling it again.
test-floors: $(VENV)/package.stamp
	$(BIN)/python -m venv .venv-floors
	.venv-floors/bin/python $(PIP) install --quiet --no-compile -r requirements/floors.txt \
		pytest hypothesis pandas
	cp -R $(VENV)/lib/python*/site-packages/*sparselayers* .venv-floors/lib/python*/site-packages
	OMP_NUM_THREADS=1 .venv-floors/bin/python -m pytest -m "not slow" $(FLOOR_TESTS:%=tests/%) $(ARGS)

$(VENV)/package.stamp: requirements/demo.txt pyproject.toml $(KERNEL_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) install --quiet -r requirements/demo.txt
	$(BIN)/python $(PIP) install --quiet --no-deps --editable .
	touch $@

$(VENV)/dev.stamp: $(VENV)/package.stamp requirements/dev.txt requirements/apart.txt
	$(BIN)/python $(PIP) install --quiet -r requirements/dev.txt
	$(BIN)/python $(PIP) install --quiet --no-deps --upgrade --target $(VENV)/torchao -r requirements/apart.txt
	touch $@

# The kernels on their own, without Python. $(1) is the build folder and $(2) its options.
define build_self_test
	$(BIN)/cmake -S . -B $(1) -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN))/ninja -DSL_SELF_TEST=ON $(2)
	$(BIN)/cmake --build $(1)
endef
SANITIZE := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
# Instrumenting takes most of that build's time, and is wasted on kernels that cannot run here.
UNSANITIZED = $(shell grep -qs avx2 /proc/cpuinfo && ! grep -q avx512f /proc/cpuinfo && echo avx512)
VNNI_AS_AVX512 = $(shell grep -qs avx512_vnni /proc/cpuinfo && ! grep -q avx_vnni /proc/cpuinfo && echo ON)
FOR_ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu
WITH_ZIG := -DPython_EXECUTABLE=$(abspath $(BIN))/python -DSL_ZIG_TARGET

test-sanitizers: $(VENV)/dev.stamp
	$(call build_self_test,build/sanitizers,-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(SANITIZE)" \
		-DSL_UNSANITIZED=$(UNSANITIZED) -DSL_VNNI_AS_AVX512=$(VNNI_AS_AVX512))
	build/sanitizers/self_test
	build/sanitizers/int8_test
	build/sanitizers/fused_test
	build/sanitizers/limit_test

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-neon: $(VENV)/dev.stamp
	$(call build_self_test,build/neon,$(FOR_ARM))
	$(QEMU) build/neon/self_test
	$(QEMU) build/neon/int8_test
	$(QEMU) build/neon/fused_test
	$(QEMU) build/neon/sharing_test

$(VENV)/zig.stamp: $(VENV)/dev.stamp requirements/zig.txt
	$(BIN)/python $(PIP) install --quiet --no-compile -r requirements/zig.txt
	touch $@

# Needs Debian's wine and wine64.
test-windows: $(VENV)/zig.stamp
	$(call build_self_test,build/windows,$(WITH_ZIG)=x86_64-windows-gnu)
	scripts/run_in_wine.sh $(addprefix build/windows/,self_test.exe int8_test.exe fused_test.exe)

# The library and the self-tests link, but only a Mac can run them.
build-macos: $(VENV)/zig.stamp
	$(call build_self_test,build/macos,$(WITH_ZIG)=aarch64-macos.11.0)

# The GPU targets use the CUDA build of torch that $(PYTHON) already has. With SOURCES=DIR, a
# folder that `make gpu-sources SOURCES=DIR` filled on a connected machine, they need no network.
FROM_SOURCES = $(if $(SOURCES),--sources $(SOURCES))
OFFLINE = $(if $(SOURCES),--no-index --find-links $(SOURCES))
GPU_BIN := .venv-gpu/bin
DEVICE ?= cuda
GPU_STEPS := gpu-build gpu-test-triton gpu-test-others gpu-time-aims gpu-time-linear gpu-time-others
GPU_TESTS ?= tests/contract
GPU_PYTEST = OMP_NUM_THREADS=1 $(GPU_BIN)/python -m pytest --device $(DEVICE) $(GPU_TESTS)
GPU_WORKERS ?= -n 8 --dist worksteal

# Each step can be made alone, and is meant to take under ten minutes on 16 cores. One that fails
# does not stop the rest.
test-gpu:
	$(MAKE) --keep-going --jobs 1 $(GPU_STEPS)

.venv-gpu/ready.stamp: requirements/gpu.txt
	$(PYTHON) -m venv .venv-gpu || $(PYTHON) -m venv --without-pip .venv-gpu
	$(PYTHON) -c "import sys; print(*filter(None, sys.path), sep='\n')" \
		> "$$($(GPU_BIN)/python -c "import site; print(site.getsitepackages()[0])")/outer.pth"
	$(GPU_BIN)/python $(PIP) install --quiet $(OFFLINE) -r requirements/gpu.txt
	touch $@

gpu-build: .venv-gpu/ready.stamp
	PATH="$(abspath $(GPU_BIN)):$$PATH" $(GPU_BIN)/python scripts/install_torch_sparse.py \
		$(if $(filter cpu,$(DEVICE)),,--cuda) $(FROM_SOURCES)

gpu-test-triton: .venv-gpu/ready.stamp
	$(GPU_PYTEST) $(GPU_WORKERS) --backends triton -k triton

gpu-test-others: .venv-gpu/ready.stamp
	$(GPU_PYTEST) $(GPU_WORKERS) --backends torch_sparse,torch,dense

gpu-time-%: .venv-gpu/ready.stamp
	$(GPU_BIN)/python -m benchmarks.gpu --device $(DEVICE) --suites $* $(ARGS)

# Every step of test-gpu on the CPU, at toy size, with the wheels of torch-sparse that are cached.
rehearse-gpu: $(VENV)/torch-sparse.stamp
	PIP_NO_INDEX=1 TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(MAKE) test-gpu \
		PYTHON=$(abspath $(BIN))/python DEVICE=cpu \
		GPU_TESTS=tests/contract/test_layer_kinds.py::test_results_and_gradients \
		GPU_WORKERS="-n 1 --dist worksteal" ARGS=--toy

# For a machine with another Python, add for example ARGS="--python-version 3.12".
gpu-sources: $(VENV)/dev.stamp
	$(if $(SOURCES),,$(error Say where to put them: make gpu-sources SOURCES=sources))
	$(BIN)/python scripts/install_torch_sparse.py --fetch $(SOURCES)
	$(BIN)/python $(PIP) download --only-binary :all: -d $(SOURCES) -r requirements/gpu.txt $(ARGS)

# The peers get an environment of their own. The benchmark names any that would not install.
benchmark:
	$(MAKE) VENV=.venv-benchmark .venv-benchmark/peers.stamp
	.venv-benchmark/bin/python -m benchmarks.layers $(ARGS)

$(VENV)/peers.stamp: export PATH := $(abspath $(BIN)):$(PATH)
$(VENV)/peers.stamp: $(VENV)/dev.stamp
	-$(BIN)/python scripts/install_torch_sparse.py
	-$(BIN)/python $(PIP) install --quiet onnx==1.24.0 onnxruntime==1.32.0
	-$(BIN)/python $(PIP) install --quiet sparselab==0.2.2 pybind11==3.1.0
	-$(BIN)/python $(PIP) install --quiet --no-build-isolation sparseprop==0.1.14
	touch $@
