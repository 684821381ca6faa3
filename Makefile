# make demo            build, then check and time dispatch and combine (on the GPU if there is one)
# make test            linters, and all tests that need no GPU
# make test-quick      one build without CUDA, and the tests that are soon over
# make test-verbs      the network tests over verbs, in an emulated guest
# make test-gpu        all tests that need a GPU
# make test-gpu-quick  a few that between them run every kernel
# make format          rewrite the sources in the project's style

PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# pip leaves compiling to the first import, and the tests start many interpreters.
unexport PYTHONDONTWRITEBYTECODE
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

NATIVE := $(shell find include src python/binding tests/cpp examples benchmarks \
            -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
INSTALL := pip install --quiet --no-build-isolation --no-deps --editable

SANITIZERS := thread address
SANITIZE_thread := thread
SANITIZE_address := address,undefined

.PHONY: demo build test test-quick test-gpu test-gpu-quick \
        lint format test-cpp test-python test-verbs test-build test-packages \
        test-install lint-cpp lint-python timed-checks other-checks $(SANITIZERS:%=build-%)

demo: build
	scripts/with-mps shuttle-ep check
	scripts/with-mps shuttle-ep bench

# Enough for the builds that need no Python, which so need not wait for PyTorch.
.venv/cmake:
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet 'cmake>=3.25' ninja
	touch $@

# The tests load two files of torchtitan, which need none of a trainer's many dependencies.
.venv/ready: requirements-dev.txt .venv/cmake
	.venv/bin/pip install --quiet --no-compile --requirement $<
	.venv/bin/pip install --quiet --no-compile --no-deps torchtitan==0.4.0
	touch $@

# $(call install,FOLDER,TESTS,MORE). With ON for TESTS it also builds the C++ tests, with warnings as
# errors.
define install
	.venv/bin/$(INSTALL) . -Cbuild-dir=build/$(1) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -Ccmake.define.SHUTTLE_TESTS=$(2) -Ccmake.define.SHUTTLE_WERROR=$(2) $(3)
	.venv/bin/$(INSTALL) compat
endef

build: .venv/ready
	$(call install,main,OFF)

test-build: .venv/ready test-packages
	$(call install,main,ON)

# Debian's packages for the tests. `ip` makes network namespaces, and ccache serves the install checks.
TEST_PACKAGES := libgtest-dev libfabric-dev libopenmpi-dev openmpi-bin iproute2 ccache
test-packages:
	@(printf '#include <%s>\n' gtest/gtest.h rdma/fabric.h | $(CXX) -std=c++20 -E -x c++ - \
	  && command -v mpicxx && command -v mpirun && command -v ip && command -v ccache) >/dev/null 2>&1 \
	  || (apt-get update -q && apt-get install -qy --no-install-recommends $(TEST_PACKAGES)) \
	  || (echo 'The tests need these packages: $(TEST_PACKAGES).' >&2 && false)

# Many tests check how long something takes, so only one suite of them runs at a time. What has no
# deadline runs beside it, in the time that the suite spends waiting.
BUILT := $(addprefix --assume-old=,test-build $(SANITIZERS:%=build-%))
test:
	$(MAKE) --jobs=2 --output-sync=target test-build $(SANITIZERS:%=build-%)
	$(MAKE) --jobs=2 --output-sync=target timed-checks other-checks

timed-checks:
	$(MAKE) $(BUILT) test-cpp
	$(MAKE) $(BUILT) test-python
	$(MAKE) $(BUILT) test-verbs

other-checks:
	chrt --idle 0 $(MAKE) $(BUILT) lint
	chrt --idle 0 $(MAKE) $(BUILT) test-install

lint: lint-cpp lint-python

lint-cpp: test-build
	@clang-format --dry-run --Werror $(NATIVE)
	scripts/tidy build/main

lint-python: test-build
	ruff format --check --quiet
	ruff check --quiet
	mypy

# These leave CUDA out, and so also show that Shuttle builds without nvcc.
$(SANITIZERS:%=build-%): build-%: .venv/cmake test-packages
	cmake -S . -B build/$* -G Ninja --log-level=WARNING -DSHUTTLE_CUDA=OFF -DSHUTTLE_TESTS=ON \
	  -DSHUTTLE_WERROR=ON -DSHUTTLE_SANITIZER=$(SANITIZE_$*)
	cmake --build build/$* -- --quiet

test-cpp: test-build $(SANITIZERS:%=build-%)
	set -e; for folder in main $(SANITIZERS); do \
	  SHUTTLE_BACKEND=cpu ctest --test-dir build/$$folder --output-on-failure; \
	done

test-python: test-build
	pytest -q

VERBS_PACKAGES := qemu-system-x86 ibverbs-providers
test-verbs: test-build
	@(command -v qemu-system-x86_64 && test -e /etc/libibverbs.d/rxe.driver) >/dev/null \
	  || (apt-get update -q && apt-get install -qqy --no-install-recommends $(VERBS_PACKAGES)) \
	  || (echo 'The guest needs these packages: $(VERBS_PACKAGES).' >&2 && false)
	tests/verbs/run build/main/tests/cpp/shuttle_tests build/verbs

# With INSTALL_TESTS=--full, its builds are optimised, for every architecture, and share nothing.
test-install: test-build
	pytest -q -p no:cacheprovider tests/install $(INSTALL_TESTS)

# It leaves the build without CUDA in .venv; every other target puts its own back.
test-quick: .venv/ready test-packages
	$(call install,quick,ON,-Ccmake.define.SHUTTLE_CUDA=OFF)
	SHUTTLE_BACKEND=cpu build/quick/tests/cpp/shuttle_tests --gtest_brief=1 \
	  --gtest_filter='-*Failure.*:Ending.*:Nodes.*:*_seed2:*/8x*'
	build/quick/tests/cpp/schedules 1 1000
	pytest -q tests/python --quick --seeds 0:4

test-gpu: test-build
	cmake --build build/main --target mixed_group_weakened
	scripts/test-gpu build/main/tests/cpp/shuttle_tests

test-gpu-quick: test-build
	scripts/test-gpu --quick build/main/tests/cpp/shuttle_tests

format: .venv/ready
	@clang-format -i $(NATIVE)
	ruff format --quiet
