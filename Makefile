# Every target makes the environment that it needs. To use another: make test PYTHON3=python3.12 ENV=.venv-3.12
PYTHON3 ?= python3
ENV ?= .venv
PYTHON := $(ENV)/bin/python
RUNTIME := $(ENV)/.runtime
VENV := $(ENV)/.dev
DOCS_ENV := $(ENV)/.docs
PROMPT ?= Why is the sky blue? Answer in two sentences.
MARKS ?= not slow
OPTIMIZED ?= optimized

# The oldest Python that is supported, and the only one that all of the serving stacks run on.
OLDEST_PYTHON ?= $(or $(shell .ci/find-python 3.12),$(error set OLDEST_PYTHON to the path of Python 3.12))

.PHONY: run check test test-slow test-optimized test-oldest lint docs install-check

run: $(RUNTIME)
	@$(ENV)/bin/jax-sampling generate "$(PROMPT)" --temperature 0.3 --top-k 50 --top-p 0.95 --max-tokens 128

# Everything that CI can run, with nothing skipped.
check: lint docs test test-slow test-optimized test-oldest install-check check-compilers

# pyproject.toml describes the markers. TESTS takes paths and other arguments of pytest.
PYTEST = -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test: $(VENV)
	$(PYTHON) $(PYTEST) -m "$(MARKS)" $(TESTS)

test-slow: $(VENV)
	$(PYTHON) $(PYTEST) -m "slow and not optimized" $(TESTS)

# With XLA_FLAGS set, even to nothing, the tests compile as a user's program does.
test-optimized: $(VENV)
	XLA_FLAGS= $(PYTHON) $(PYTEST) -m "$(OPTIMIZED)" $(TESTS)

OLDEST_ENV := .venv-oldest
OLDEST_PYTEST = $(OLDEST_ENV)/bin/python $(PYTEST) -p tests.controllers.old_llguidance

# vLLM pins llguidance 1.7, whose faults are not those of the lowest release, so the grammars run on it too.
test-oldest: $(OLDEST_ENV)/.installed
	$(OLDEST_PYTEST) -m "oldest and not slow" $(TESTS)
	PYTHONPATH=$(OLDEST_ENV)/vllm $(OLDEST_PYTEST) tests/controllers/grammars

lint: $(VENV)
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/mypy
	$(ENV)/bin/lint-imports

# The manual and the API reference, as a site that opens from disk. A warning, such as a broken link, is an error.
docs: $(DOCS_ENV)
	rm -rf build/site build/site-source
	$(PYTHON) -m docs.site.gather build/site-source
	$(PYTHON) -m sphinx --quiet --fail-on-warning -c docs/site -d build/site-source/.doctrees build/site-source build/site
	@echo "Open build/site/index.html"

# Builds a wheel, and runs it from a plain install outside the checkout.
install-check:
	set -e; place=$$(mktemp -d); trap 'rm -rf "$$place"' EXIT; \
	$(PYTHON3) -m venv "$$place/env"; \
	"$$place/env/bin/pip" wheel --quiet --no-deps --wheel-dir "$$place" "git+file://$(CURDIR)"; \
	cd "$$place"; env/bin/pip install --quiet ./*.whl; \
	env/bin/jax-sampling generate "What is the capital of France?" --preset greedy --max-tokens 12 $(INSTALLED_FLAGS) \
		| grep Paris

$(RUNTIME): pyproject.toml
	@$(PYTHON3) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("jax_sampling needs Python 3.12 or later")'
	$(PYTHON3) -m venv $(ENV)
	$(PYTHON) -m pip install --quiet -e . $(PINS)
	@touch $@

$(VENV): $(RUNTIME)
	$(PYTHON) -m pip install --quiet -e ".[dev]" $(PINS)
	@touch $@

$(DOCS_ENV): $(RUNTIME)
	$(PYTHON) -m pip install --quiet -e ".[docs]" $(PINS)
	@touch $@

$(OLDEST_ENV)/.installed: pyproject.toml .ci/lowest.txt
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -e ".[dev]" -c .ci/lowest.txt
	$(@D)/bin/pip install --quiet --upgrade --target $(@D)/vllm "llguidance~=1.7.0"
	@touch $@

# Runs a command in a network namespace of its own. Empty where the system does not allow that.
ISOLATE = $(shell for flags in -n -rn; do unshare $$flags true 2>/dev/null && echo unshare $$flags && break; done)

include benchmarks/peers/peers.mk benchmarks/compiled/compiled.mk benchmarks/gpu/gpu.mk tests/stacks/stacks.mk
