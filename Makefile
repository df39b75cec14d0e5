# Every target does its own set-up, in .venv and build/.
#
#   make demo     train a classifier and attack it, eagerly and compiled
#   make test     test-c, test-sanitize, test-python, conformance, test-cuda and lint
#   make test-cuda    test the CUDA back end without a GPU; test-cuda-full adds every workload and case
#   make test-cuda-torch  the same Python tests with the CUDA build of torch, of Python CUDA_PYTHON
#   make test-gpu     test it on a GPU, offline, with the torch that PYTHON has; bench-gpu times it there
#   make test-matrix  test a built wheel on each Python of MATRIX, which must be on PATH, with its torch
#   make test-arm     cross-compile the C tests and their generated code for Arm, and run them under QEMU
#   make test-package install the source distribution and a repaired wheel, and run the demo with each
#   make dev      build the extension in place, for .venv/bin/python
#   make format   rewrite the sources in the project's style
#   make bench    time the workloads beside PyTorch (BENCH=--help lists the options)
#   make fuzz     compare 20,000 random steps with eager, then more under ASan (FUZZ=--help)
#   make fuzz-graph   fuzz the reader of saved graphs with libFuzzer, which needs clang (FUZZ=-help=1)
#
# ONLY=test_verify picks one C test; PYTEST="-k adam" and CONFORMANCE="-k adam" pass arguments on.

PYTHON ?= python3
MATRIX ?= 3.11 3.12 3.13 3.14 3.15
TORCH_3.11 := torch==2.13.0
TORCH_3.12 := torch==2.11.*
TORCH_3.13 := torch==2.14.*
TORCH_3.14 := torch==2.14.*
TORCH_3.15 := torch

# Found before .venv joins PATH, since the targets for a GPU use the machine's own torch.
GPU_PYTHON := $(shell command -v $(PYTHON))

export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are installed without bytecode. Unless Python may write it, every process compiles PyTorch again.
unexport PYTHONDONTWRITEBYTECODE
BUILD_TOOLS := .venv/.build-tools
VENV := .venv/.installed
# It asks for torchvision, which the attacks that are tested do not use.
ATTACKS := --no-deps torchattacks==3.5.1
NVIDIA := build/nvidia/.installed
C_FILES = $(shell find src tests/c tests/cuda -name '*.[ch]' -o -name '*.cpp')
JOBS = $(shell nproc)

# $(call build,FOLDER,CMAKE OPTIONS,TARGET) configures once, then leaves the rest to ninja.
configure = [ -f build/$1/build.ninja ] || cmake -S . -B build/$1 -G Ninja $2
build = { $(call configure,$1,$2); } && ninja -C build/$1 -j $(JOBS) $3
# $(call locked,FOLDER,COMMAND) lets several shells share a build folder.
locked = mkdir -p build && (flock 9 && $2) 9>build/$1.lock

apt_install = sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); $$sudo apt-get update -qq && $$sudo apt-get install -y -qq $1

DEV := -DCMAKE_C_FLAGS='-O2 -g' -DWHOLESTEP_LTO=OFF -DWHOLESTEP_TEST_HOOKS=ON -DPython_EXECUTABLE='$(CURDIR)/.venv/bin/python'
CUNIT := -DCMAKE_C_FLAGS='-O1 -g' -DWHOLESTEP_EXTENSION=OFF -DWHOLESTEP_TESTS=ON
ctest = $(call locked,$1,$(call build,$1,$(CUNIT) $2,$(ONLY))) && \
	ctest --test-dir build/$1 -j $(JOBS) --output-on-failure --no-tests=error $(if $(ONLY),-R '^$(ONLY)$$') \
	$(if $(SKIP_$1),-E '^($(SKIP_$1))$$')

# The extension is replaced by rename, since writing over it would crash a Python that has it loaded.
place_extension = for built in build/dev/_core*.so; do \
	placed=python/wholestep/$${built\#\#*/}; \
	if [ $$built -nt $$placed ] || [ -f $$built -a ! -f $$placed ]; then \
		cp -p $$built $$built.new && mv -f $$built.new $$placed || exit; \
	fi; done

.PHONY: test-cuda-torch demo test test-matrix test-arm test-package dev format bench fuzz fuzz-plain fuzz-sanitize fuzz-graph cunit test-c test-sanitize test-python test-python-first test-python-rest conformance test-cuda test-cuda-full cuda-doubles test-gpu bench-gpu gpu-package lint clean

demo: dev
	.venv/bin/python examples/digits_attack.py

# The C tests run while PyTorch is installed, and then the other parts side by side, the longest first, so their idle
# threads must sleep. The C suites that spend minutes in the compiler run once each, with or without the sanitizers.
SIDE_BY_SIDE = OMP_WAIT_POLICY=passive $(MAKE) --jobs $(JOBS) --output-sync --keep-going \
	SKIP_test='test_program|test_sliding_programs|test_sized_schedule' \
	SKIP_sanitize='test_convolution|test_gemm|test_sized_program|test_prelude|test_recurrent'

test:
	+$(SIDE_BY_SIDE) dev cuda-doubles test-sanitize
	+$(SIDE_BY_SIDE) $(addprefix --assume-old=,dev cuda-doubles cunit) CASES='--sample 100' \
		test-python-rest test-python-first conformance lint test-cuda test-c

dev: $(VENV)
	@$(call locked,dev,$(call build,dev,$(DEV)) && $(place_extension))

test-c: $(BUILD_TOOLS) cunit
	@$(call ctest,test)

test-sanitize: $(BUILD_TOOLS) cunit
	@$(call ctest,sanitize,-DWHOLESTEP_SANITIZE=ON)

test-python: dev
	.venv/bin/python -m pytest $(PYTEST)

# Two halves of about equal length, for `test`.
FIRST_HALF := tests/python/operators tests/python/replay tests/python/finding
test-python-first: dev
	.venv/bin/python -m pytest -p no:cacheprovider $(FIRST_HALF) $(PYTEST)

test-python-rest: dev
	.venv/bin/python -m pytest $(addprefix --ignore=,$(FIRST_HALF)) $(PYTEST)

conformance: dev
	.venv/bin/python tests/conformance/run.py $(CASES) $(CONFORMANCE)
	$(if $(CONFORMANCE),,.venv/bin/python tests/conformance/run.py --with auto --sample 40)

# $(call doubles,VENV)
doubles = $(CUNIT) -DWHOLESTEP_NVIDIA='$(CURDIR)/build/nvidia/nvidia/cu13' \
	-DWHOLESTEP_TORCH="$$(echo '$(CURDIR)'/$1/lib/python*/site-packages/torch)"
SIMULATED := .venv/bin/python tests/cuda/simulated_gpu.py
ON_GPU := tests/conformance/run.py --device cuda --level graph --no-replay
CUDA_CASES ?= --sample 8

cuda-doubles: $(VENV) $(NVIDIA) cunit
	@$(call locked,cuda,$(call build,cuda,$(call doubles,.venv),cuda_tests))

# The C tests run beside the Python ones.
test-cuda: dev cuda-doubles
	ctest --test-dir build/cuda -L cuda --output-on-failure --no-tests=error > build/cuda/ctest.log & \
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest tests/cuda $(PYTEST); status=$$?; \
	wait $$! || status=1; cat build/cuda/ctest.log; exit $$status
	CUDA_LAUNCH_BLOCKING=1 OMP_NUM_THREADS=1 $(SIMULATED) $(ON_GPU) $(CUDA_CASES)

test-cuda-full:
	WHOLESTEP_CUDA_SWEEP=1 WHOLESTEP_CUDA_GRAPHS=60 $(MAKE) test-cuda CUDA_CASES='--timeout 900 --jobs $(JOBS)'

CUDA_PYTHON ?= 3.12

test-cuda-torch: .venv-$(CUDA_PYTHON)/.installed $(NVIDIA) cunit
	.venv-$(CUDA_PYTHON)/bin/python -m pip install --quiet --no-deps --force-reinstall .
	@$(call build,cuda-$(CUDA_PYTHON),$(call doubles,.venv-$(CUDA_PYTHON)),torch_gpu)
	WHOLESTEP_DOUBLES=build/cuda-$(CUDA_PYTHON) OMP_NUM_THREADS=1 .venv-$(CUDA_PYTHON)/bin/python -m pytest tests/cuda $(PYTEST)

$(NVIDIA): tests/cuda/requirements.txt | $(VENV)
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target build/nvidia -r $<
	@touch $@

# These install nothing: PYTHON has a torch with CUDA, pytest and pytest-xdist, and CMake and Ninja are on PATH.
GPU_JOBS ?= 12

gpu-package:
	@$(call locked,gpu,$(call build,gpu,-DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE='$(GPU_PYTHON)'))
	@rm -rf build/gpu/wholestep && cp -r python/wholestep build/gpu && cp build/gpu/_core*.so build/gpu/wholestep

test-gpu: gpu-package
	PYTHONPATH=build/gpu $(GPU_PYTHON) -m wholestep doctor
	export PYTHONPATH=build/gpu OMP_NUM_THREADS=1 WHOLESTEP_REAL_GPU=1 WHOLESTEP_CUDA_SWEEP=1; \
	$(GPU_PYTHON) -m pytest -v -n $(GPU_JOBS) tests/cuda $(PYTEST); status=$$?; \
	$(GPU_PYTHON) $(ON_GPU) --jobs $(GPU_JOBS) $(GPU_CASES) && exit $$status

bench-gpu: gpu-package
	PYTHONPATH=build/gpu $(GPU_PYTHON) benchmarks/run_gpu.py --json build/gpu/bench.json $(BENCH)

test-matrix: $(addprefix test-wheel-,$(MATRIX))

test-wheel-%: .venv-%/.installed
	.venv-$*/bin/python -m pip install --quiet --no-deps --force-reinstall .
	.venv-$*/bin/python -m wholestep doctor
	.venv-$*/bin/python -m pytest $(PYTEST)
	.venv-$*/bin/python tests/conformance/run.py $(CONFORMANCE)

ARM_ROOT := $(CURDIR)/build/arm-root
ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
	-DCMAKE_C_FLAGS='-O2 -g' -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 -DONEDNN_LIBRARY=OFF \
	-DCUNIT_INCLUDE_DIR='$(ARM_ROOT)/usr/include' -DCUNIT_LIBRARY='$(ARM_ROOT)/usr/lib/aarch64-linux-gnu/libcunit.a'

test-arm: $(VENV) build/arm-root/.installed
	@export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu CC='$(CURDIR)/tools/arm-cc'; $(call ctest,arm,$(ARM))

# Arm's CUnit is only unpacked, from package lists of its own, so the system gains no second architecture.
build/arm-root/.installed:
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-gcc >/dev/null || \
		{ $(call apt_install,qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross); }
	mkdir -p $(@D)/lists/partial && cd $(@D) && for command in update 'download libcunit1-dev'; do \
		apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Dir::State::Lists='$(ARM_ROOT)/lists' \
			-o Dir::State::Status=/dev/null -o Dir::Cache='$(ARM_ROOT)' $$command || exit; \
	done && dpkg -x libcunit1-dev_*.deb .
	@touch $@

test-package: $(VENV)
	.venv/bin/python tools/check_packages.py

bench: dev
	.venv/bin/python benchmarks/run.py $(BENCH)

fuzz: fuzz-plain fuzz-sanitize

fuzz-plain: dev
	PYTHONPATH=tests .venv/bin/python -m fuzz $(FUZZ)

# Python is not built with ASan, so its runtime is preloaded, with the C++ library whose throws it intercepts.
fuzz-sanitize: $(VENV)
	@$(call locked,asan,$(call build,asan,$(DEV) -DWHOLESTEP_SANITIZE=ON))
	@rm -rf build/asan/wholestep && cp -r python/wholestep build/asan && cp build/asan/_core*.so build/asan/wholestep
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc CC="env -u LD_PRELOAD $(CC)" \
	PYTHONPATH=build/asan:tests .venv/bin/python -m fuzz --seed 1 --interpreted 2000 --compiled 200 $(FUZZ)

LIBFUZZER := -DCMAKE_C_COMPILER=clang -DCMAKE_C_FLAGS='-O1 -g -fsanitize=fuzzer-no-link' \
	-DWHOLESTEP_EXTENSION=OFF -DWHOLESTEP_SANITIZE=ON -DWHOLESTEP_FUZZER=ON

fuzz-graph: $(VENV)
	@$(call locked,fuzzer,$(call build,fuzzer,$(LIBFUZZER),read_graph)) && mkdir -p build/fuzzer/corpus
	build/fuzzer/read_graph -max_total_time=300 -timeout=20 -artifact_prefix=build/fuzzer/ \
		-dict=tests/c/fuzz/graph.dict $(FUZZ) build/fuzzer/corpus tests/c/fuzz/seeds tests/python/export/format_1

lint: dev cuda-doubles
	@.venv/bin/clang-format --dry-run --Werror $(C_FILES)
	.venv/bin/python tools/layers.py src
	.venv/bin/python tools/check_macos.py
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	find src -name '*.c' | xargs -n 4 -P $(JOBS) clang-tidy -p build/dev --quiet
	find tests -name '*.c' -o -name '*.cpp' | xargs -n 1 -P $(JOBS) clang-tidy -p build/cuda --quiet

format: $(VENV)
	@.venv/bin/clang-format -i $(C_FILES)
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format

clean:
	rm -rf build python/wholestep/_core*.so

cunit:
	@echo '#include <CUnit/Basic.h>' | $(CC) -E - >/dev/null 2>&1 || { \
		echo "Installing CUnit with apt (elsewhere, install it with your package manager)"; \
		$(call apt_install,libcunit1-dev); }

# All that the C tests need.
$(BUILD_TOOLS): requirements-dev.txt
	@[ -x .venv/bin/pip ] || $(PYTHON) -m venv .venv
	grep -E '^(cmake|ninja|onednn)' $< | .venv/bin/python -m pip install --quiet --disable-pip-version-check -r /dev/stdin
	@touch $@

$(VENV): requirements-dev.txt | $(BUILD_TOOLS)
	@echo "Installing PyTorch and the development tools into .venv; the first time takes a few minutes"
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -r $<
	.venv/bin/python -m pip install --quiet --disable-pip-version-check $(ATTACKS)
	@echo '$(CURDIR)/python' > "$$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/wholestep.pth"
	@touch $@

# Compiled packages are not pinned here, since a new Python has wheels of their latest versions only.
.PRECIOUS: .venv-%/.installed
.venv-%/.installed: requirements-dev.txt
	[ -x .venv-$*/bin/pip ] || python$* -m venv .venv-$*
	sed -E '/^torch==/d; /^# Linters/,$$d; s/^(numpy|matplotlib|scikit-learn)==.*/\1/' $< > .venv-$*/requirements.txt
	.venv-$*/bin/python -m pip install --quiet --prefer-binary --upgrade '$(TORCH_$*)' -r .venv-$*/requirements.txt
	.venv-$*/bin/python -m pip install --quiet $(ATTACKS)
	@touch $@
