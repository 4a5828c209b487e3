# Every target builds the virtual environment that it needs, under .venvs/.
# PYTHON=path picks the interpreter; ARGS="..." goes to the program that the target runs.
# JAX="jax[tpu]" picks the build for an accelerator; an NVIDIA GPU is found without it.

JAX ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 'jax[cuda13]' || echo jax)

.PHONY: demo test test-extended test-all test-newest with-libtpu
.PHONY: lint docs notebooks ci-environments constraints clean
.PHONY: bench bench-static speed compare-transformers compare-peft compare-llama
.DEFAULT_GOAL := demo

pytest = .venvs/$1/bin/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile $(SAMPLE)
PEERS = --peers .venvs/peers/bin/python

demo: .venvs/demo/ready
	@.venvs/demo/bin/python -m jaxaclnn.demo $(ARGS)

test: .venvs/test/ready
	$(call pytest,test) -m "not (extended or slow)" $(ARGS)

# Needs the Debian packages that .ci/run lists. The wheel and the C++ builds do not depend on jax's version.
test-extended: ci-environments
	$(call pytest,test) -m "extended and not slow"
	.venvs/peers/bin/python -c 'import sys; assert sys.version_info[:2] == (3, 11), "needs Python 3.11"'
	$(call pytest,peers) -m "not slow" --ignore tests/cpu --ignore tests/delivery $(or $(SAMPLE),--sample=thin)
	$(call pytest,peers) tests/peers --dist load
	$(call pytest,gpu-compiler) tests/compiled

# The operators' slow tests take 20 GB each, so they run one at a time.
test-all: ci-environments .venvs/oldest-kernels/ready
	$(MAKE) test test-extended SAMPLE=--sample=all
	$(call pytest,oldest-kernels) tests/compiled
	$(call pytest,test) -m slow --sample=all --ignore tests/attention --ignore tests/moe
	$(call pytest,test) -m slow --sample=all tests/attention tests/moe -n 0

# Installs anew each time, with no pins.
test-newest:
	$(MAKE) --always-make .venvs/newest/ready
	$(call pytest,newest) -m "not slow" $(ARGS)
	$(call pytest,newest) tests/peers/test_flax.py $(ARGS)

with-libtpu: .venvs/tpu-compiler/ready
	$(call pytest,tpu-compiler) tests/compiled -m "not stand_in" $(ARGS)
	.venvs/tpu-compiler/bin/python -m benchmarks.static tpu

ci-environments: .venvs/peers/ready .venvs/test/ready .venvs/gpu-compiler/ready

docs: .venvs/test/ready
	NO_MKDOCS_2_WARNING=1 DISABLE_MKDOCS_2_WARNING=true .venvs/test/bin/python -m mkdocs build --strict $(ARGS)

notebooks: .venvs/test/ready
	.venvs/test/bin/python scripts/run-notebooks --save $(ARGS)

lint: .venvs/test/ready
	.venvs/test/bin/python -m ruff check . scripts/run-notebooks scripts/draw-speedups
	.venvs/test/bin/python -m ruff format --check . scripts/run-notebooks scripts/draw-speedups
	.venvs/test/bin/python -m mypy
	find jaxaclnn tests benchmarks -name '*.cc' -o -name '*.h' | xargs .venvs/test/bin/clang-format --dry-run -Werror

bench: .venvs/demo/ready .venvs/peers/ready
	@.venvs/demo/bin/python -m benchmarks $(PEERS) $(ARGS)

bench-static: .venvs/gpu-compiler/ready
	@.venvs/gpu-compiler/bin/python -m benchmarks.static $(or $(ARGS),gpu)

compare-transformers: .venvs/demo/ready .venvs/peers/ready
	@.venvs/demo/bin/python -m benchmarks.pretrained $(PEERS) $(ARGS)

compare-peft: .venvs/demo/ready .venvs/peers/ready
	@.venvs/demo/bin/python -m benchmarks.tuning $(PEERS) $(ARGS)

compare-llama: .venvs/demo/ready .venvs/llama/ready
	@.venvs/demo/bin/python -m benchmarks.generation --llama .venvs/llama/bin/python $(ARGS)

# The README's first table.
speed: compare-llama
	@for name in attention paged grouped_matmul float_experts mx_matmul; do \
		$(MAKE) --silent bench ARGS=$$name || exit 1; \
	done

clean:
	rm -rf .venvs

# Moves every pin to the newest release that the environments below allow. Run `make test-all` after it.
constraints: .venvs/resolver/ready
	printf '%s\n' $(TOOLS) $(ON_LINUX) "jax<=$(NEWEST_JAX)" uv $(BUILDERS) \
		| $(RESOLVE) --python-version 3.11 -o constraints/main.txt
	printf '%s\n' $(GPU_COMPILER) jax==$(OLDEST_KERNEL_JAX) $(BUILDERS) \
		| $(RESOLVE) --python-version 3.12 -o constraints/oldest-kernels.txt
	printf '%s\n' $(TORCH) $(LLAMA) "jax<=$(NEWEST_JAX)" $(BUILDERS) $(PEER_BUILDERS) \
		| $(RESOLVE) --python-version 3.11 -o constraints/peers.txt

NEWEST_JAX = 0.12.1
OLDEST_KERNEL_JAX = 0.11.2
RESOLVE = .venvs/resolver/bin/uv pip compile - --quiet --upgrade --universal --no-annotate \
	--no-emit-package jaxaclnn --custom-compile-command "make constraints"
BUILDERS = hatchling editables
# gptqmodel builds only with an older setuptools.
PEER_BUILDERS = scikit-build-core "setuptools<83" wheel
ON_LINUX = "jax[cuda13]; sys_platform == 'linux'" \
	".[gpu-compiler]; sys_platform == 'linux' and python_version >= '3.12'"

TEST_RUNNER = pytest pytest-xdist hypothesis flatbuffers
TOOLS = ".[test,lint,docs,notebooks]"
GPU_COMPILER = ".[gpu-compiler,models]" $(TEST_RUNNER)
TORCH = ".[demo]" $(TEST_RUNNER) torch==2.13.0 transformers peft torchao flax
TORCH += compressed-tensors gptqmodel==7.6.0 autoawq nvidia-modelopt
# PEFT asks for it wherever gptqmodel is installed.
TORCH += optimum
LLAMA = llama-cpp-python gguf safetensors ml_dtypes

.venvs/demo/ready: PACKAGES = -e ".[demo]" "$(JAX)"
.venvs/test/ready: PACKAGES = -e $(TOOLS) "$(JAX)"
.venvs/newest/ready: PACKAGES = -e $(TOOLS) "$(JAX)" flax
.venvs/gpu-compiler/ready .venvs/oldest-kernels/ready: PACKAGES = -e $(GPU_COMPILER)
.venvs/tpu-compiler/ready: PACKAGES = -e ".[tpu-compiler]" $(TEST_RUNNER)
.venvs/resolver/ready: PACKAGES = uv
.venvs/peers/ready: PACKAGES = -e $(TORCH)
.venvs/llama/ready: PACKAGES = --no-binary llama-cpp-python $(LLAMA)
.venvs/llama/ready: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF
# GCC 12 drops the stores that configure AMX's tiles, and llama.cpp then crashes where it has AMX.
.venvs/llama/ready: export CXXFLAGS = $(shell grep -qs amx_tile /proc/cpuinfo && echo -fno-tree-dse -fno-dse)
.venvs/peers/ready: WHICH = --oldest
.venvs/peers/ready: override PYTHON =

PINS = constraints/main.txt
.venvs/oldest-kernels/ready: PINS = constraints/oldest-kernels.txt
.venvs/peers/ready .venvs/llama/ready: PINS = constraints/peers.txt
.venvs/newest/ready: PINS = /dev/null

# Progress goes to stderr, so that `make demo ARGS=--json` prints only JSON.
# As variables, the pins also reach the environments in which pip builds packages.
.venvs/%/ready: pyproject.toml $(wildcard constraints/*.txt)
	@python="$(PYTHON)"; [ -n "$$python" ] || python=$$(sh scripts/find-python $(WHICH)) || exit 1; \
	echo "Installing into $(@D) with $$python" >&2; \
	"$$python" -m venv --clear $(@D)
	@export PIP_CONSTRAINT=$(abspath $(PINS)) PIP_BUILD_CONSTRAINT=$(abspath $(PINS)); \
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PACKAGES) >&2
	@touch $@
