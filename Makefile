# Every target builds the virtual environment that it needs, under .venvs/.
# PYTHON=path picks the interpreter; ARGS="..." goes to the program that the target runs.
# JAX="jax[tpu]" picks the build for an accelerator; an NVIDIA GPU is found without it.

JAX ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 'jax[cuda13]' || echo jax)

.PHONY: demo test test-oldest test-compiled test-compiled-oldest test-peers test-all lint
.PHONY: test-stand-ins test-examples test-install test-notebooks notebooks bench bench-static compare-transformers clean
.DEFAULT_GOAL := demo

PYTEST = -m pytest -q -n auto --maxprocesses 8 --dist loadfile
TEST_RUNNER = pytest pytest-xdist hypothesis flatbuffers
PEERS = --peers .venvs/peers/bin/python

demo: .venvs/demo/ready
	@.venvs/demo/bin/python -m jaxaclnn.demo $(ARGS)

test: .venvs/test/ready
	.venvs/test/bin/python $(PYTEST) -m "not (slow or stand_in or example)" $(ARGS)

test-stand-ins: .venvs/test/ready
	.venvs/test/bin/python $(PYTEST) -m "stand_in and not slow" $(ARGS)

test-examples: .venvs/test/ready
	.venvs/test/bin/python $(PYTEST) -m "example and not slow" $(ARGS)

test-oldest: .venvs/oldest/ready
	.venvs/oldest/bin/python -c 'import sys; assert sys.version_info[:2] == (3, 11), "needs Python 3.11"'
	.venvs/oldest/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-compiled: .venvs/compilers/ready
	JAX_PLATFORMS=cpu .venvs/compilers/bin/python $(PYTEST) tests/compiled $(ARGS)

# The sample again, on the oldest jax that has the kernels.
test-compiled-oldest: .venvs/compilers-oldest/ready
	JAX_PLATFORMS=cpu .venvs/compilers-oldest/bin/python $(PYTEST) tests/compiled

test-peers: .venvs/peers/ready
	.venvs/peers/bin/python -m pytest -q tests/peers $(ARGS)

test-install:
	scripts/check-install

test-notebooks: .venvs/notebooks/ready
	.venvs/notebooks/bin/python scripts/run-notebooks $(ARGS)

notebooks: .venvs/notebooks/ready
	.venvs/notebooks/bin/python scripts/run-notebooks --save $(ARGS)

test-all: .venvs/test/ready
	$(MAKE) test test-stand-ins test-oldest test-compiled ARGS=--all-kernels
	$(MAKE) test-examples test-compiled-oldest test-peers test-install test-notebooks
	.venvs/test/bin/python -m pytest -q -m slow --all-kernels

lint: .venvs/test/ready
	.venvs/test/bin/python -m ruff check . scripts/run-notebooks scripts/draw-speedups
	.venvs/test/bin/python -m ruff format --check . scripts/run-notebooks scripts/draw-speedups
	.venvs/test/bin/python -m mypy

bench: .venvs/demo/ready .venvs/peers/ready
	@.venvs/demo/bin/python -m benchmarks $(PEERS) $(ARGS)

bench-static: .venvs/compilers/ready
	@JAX_PLATFORMS=cpu .venvs/compilers/bin/python -m benchmarks.static $(ARGS)

compare-transformers: .venvs/demo/ready .venvs/peers/ready
	@.venvs/demo/bin/python -m benchmarks.pretrained $(PEERS) $(ARGS)

clean:
	rm -rf .venvs

.venvs/demo/ready: PACKAGES = -e ".[demo]" "$(JAX)"
.venvs/test/ready: PACKAGES = -e ".[test,lint]" "$(JAX)"
.venvs/notebooks/ready: PACKAGES = -e ".[notebooks]"
.venvs/compilers/ready: PACKAGES = -e ".[compilers]" $(TEST_RUNNER)
.venvs/compilers-oldest/ready: PACKAGES = -e ".[compilers]" $(TEST_RUNNER) jax==0.11.2
.venvs/oldest/ready: PACKAGES = -e ".[test]" jax==0.9.1 jaxlib==0.9.1 "tokenizers<1"
.venvs/peers/ready: PACKAGES = -e ".[demo]" pytest hypothesis torch==2.13.0 transformers torchao compressed-tensors
.venvs/oldest/ready .venvs/peers/ready: WHICH = --oldest
.venvs/oldest/ready: override PYTHON =

# Progress goes to stderr, so that `make demo ARGS=--json` prints only JSON.
.venvs/%/ready: pyproject.toml
	@python="$(PYTHON)"; [ -n "$$python" ] || python=$$(sh scripts/find-python $(WHICH)) || exit 1; \
	echo "Installing into $(@D) with $$python" >&2; \
	"$$python" -m venv --clear $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PACKAGES) >&2
	@touch $@
