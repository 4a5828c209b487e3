# Every target builds the virtual environment that it needs, under .venvs/.
# PYTHON=path picks the interpreter; ARGS="..." goes to the program that the target runs.
# JAX="jax[tpu]" picks the build for an accelerator; an NVIDIA GPU is found without it.

JAX ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 'jax[cuda13]' || echo jax)

.PHONY: demo test test-extended test-oldest test-peers test-compiled test-all lint docs notebooks
.PHONY: bench bench-static compare-transformers compare-llama clean
.DEFAULT_GOAL := demo

PYTEST = -m pytest -q -n auto --maxprocesses 8 --dist loadfile
TEST_RUNNER = pytest pytest-xdist hypothesis flatbuffers
PEERS = --peers .venvs/peers/bin/python

demo: .venvs/demo/ready
	@.venvs/demo/bin/python -m jaxaclnn.demo $(ARGS)

test: .venvs/test/ready
	.venvs/test/bin/python $(PYTEST) -m "not (extended or stand_in or slow)" $(ARGS)

# Needs the Debian packages that .ci/run lists. Sorted by size, the longest test would start last.
test-extended: .venvs/test/ready
	.venvs/test/bin/python $(PYTEST) --no-loadscope-reorder -m "(extended or stand_in) and not slow" $(ARGS)

test-oldest: .venvs/oldest/ready
	.venvs/oldest/bin/python -c 'import sys; assert sys.version_info[:2] == (3, 11), "needs Python 3.11"'
	.venvs/oldest/bin/python $(PYTEST) -m "not slow" --ignore tests/cpu --ignore tests/delivery $(ARGS)

test-peers: .venvs/peers/ready
	.venvs/peers/bin/python -m pytest -q tests/peers $(ARGS)

test-compiled: .venvs/compilers/ready
	JAX_PLATFORMS=cpu .venvs/compilers/bin/python $(PYTEST) tests/compiled $(ARGS)

test-all: .venvs/test/ready .venvs/compilers-oldest/ready
	$(MAKE) test test-extended test-oldest test-peers test-compiled ARGS=--sample=all
	JAX_PLATFORMS=cpu .venvs/compilers-oldest/bin/python $(PYTEST) tests/compiled
	.venvs/test/bin/python -m pytest -q -m slow --sample=all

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

bench-static: .venvs/compilers/ready
	@JAX_PLATFORMS=cpu .venvs/compilers/bin/python -m benchmarks.static $(ARGS)

compare-transformers: .venvs/demo/ready .venvs/peers/ready
	@.venvs/demo/bin/python -m benchmarks.pretrained $(PEERS) $(ARGS)

compare-llama: .venvs/demo/ready .venvs/llama/ready
	@.venvs/demo/bin/python -m benchmarks.generation --llama .venvs/llama/bin/python $(ARGS)

clean:
	rm -rf .venvs

.venvs/demo/ready: PACKAGES = -e ".[demo]" "$(JAX)"
.venvs/test/ready: PACKAGES = -e ".[test,lint,docs,notebooks]" "$(JAX)"
.venvs/compilers/ready: PACKAGES = -e ".[compilers]" $(TEST_RUNNER)
.venvs/compilers-oldest/ready: PACKAGES = -e ".[compilers]" $(TEST_RUNNER) jax==0.11.2
.venvs/oldest/ready: PACKAGES = -e ".[test]" jax==0.9.1 jaxlib==0.9.1 "tokenizers<1"
.venvs/peers/ready: PACKAGES = -e ".[demo]" pytest hypothesis torch==2.13.0 transformers torchao flax
.venvs/peers/ready: PACKAGES += compressed-tensors gptqmodel==7.6.0 autoawq
.venvs/llama/ready: PACKAGES = --no-binary llama-cpp-python llama-cpp-python gguf safetensors ml_dtypes
.venvs/llama/ready: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF
# GCC 12 drops the stores that configure AMX's tiles, and llama.cpp then crashes where it has AMX.
.venvs/llama/ready: export CXXFLAGS = $(shell grep -qs amx_tile /proc/cpuinfo && echo -fno-tree-dse -fno-dse)
.venvs/oldest/ready .venvs/peers/ready: WHICH = --oldest
.venvs/oldest/ready: override PYTHON =

# Progress goes to stderr, so that `make demo ARGS=--json` prints only JSON.
.venvs/%/ready: pyproject.toml
	@python="$(PYTHON)"; [ -n "$$python" ] || python=$$(sh scripts/find-python $(WHICH)) || exit 1; \
	echo "Installing into $(@D) with $$python" >&2; \
	"$$python" -m venv --clear $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PACKAGES) >&2
	@touch $@
