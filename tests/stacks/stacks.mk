# The integrations inside whole stacks, each in an environment of its own. Included by the Makefile.

WHOLE_STACKS := sglang_jax tunix
# They need Python 3.12.
STACKS_PYTHON ?= $(OLDEST_PYTHON)

.PHONY: test-stacks
.PRECIOUS: .venv-stack-%/.installed

test-stacks: $(WHOLE_STACKS:%=test-stack-%)

# Once the model is downloaded, a stack gets loopback alone where the system allows that.
test-stack-%: .venv-stack-%/.installed
	JAX_PLATFORMS=cpu .venv-stack-$*/bin/python -c 'from jax_sampling_models import load; load("$(MODEL)")'
	HF_HUB_OFFLINE=1 JAX_PLATFORMS=cpu $(if $(ISOLATE),$(ISOLATE) $(LOOPBACK)) \
		.venv-stack-$*/bin/python -m pytest -q --disable-warnings --confcutdir tests/stacks tests/stacks/test_$*.py

# One call of pip, which shows that the library's bounds and the stack's pins agree.
.venv-stack-%/.installed: tests/stacks/%.txt pyproject.toml
	$(STACKS_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . pytest --requirement $<
	$(if $(filter sglang_jax,$*),$(@D)/bin/pip install --quiet --no-deps sglang-jax==0.0.2)
	touch $@
