# Compiles for TPUs and GPUs without one, in environments of its own. Included by the Makefile.

# The bounds hold for these compilers. libtpu's version follows from JAX's.
COMPILERS_JAX := 0.12.2

# With CHIPS=h100, libtpu is not needed.
CHIPS ?= v5e v6e h100

# With LOGITS=synthetic, no model is needed.
LOGITS ?= recorded
RECORDING := $(if $(filter recorded,$(LOGITS)),recorded-logits)

# The compilers need no network, so they get none where the system allows that.
compiled = JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(ISOLATE) .venv-compilers-$(1)/bin/python \
	-m benchmarks.compiled --chip $(CHIPS) --logits $(LOGITS)
compilers = .venv-compilers-$(1)/.gpu $(if $(filter v%,$(CHIPS)),.venv-compilers-$(1)/.tpu)
COMPILED = $(call compiled,$(COMPILERS_JAX))
COMPILERS := $(call compilers,$(COMPILERS_JAX))

.PHONY: counts counts-short kernel-check kernel-counts kernel-counts-short recorded-logits tpu-check tpu-check-short
.PHONY: check-compilers check-compilers-if-changed

# A hash of all that the checks depend on. The excluded packages are above the sampler in the layers.
COMPILERS_INPUTS := jax_sampling $(foreach name,automata cli controllers engine loops rl,':!jax_sampling/$(name)') \
	benchmarks/compiled benchmarks/peers benchmarks/sampling benchmarks/record_logits.py ':!*.md' ':!*.hash'
COMPILERS_HASH = $(shell { echo $(CHIPS) $(LOGITS) $(KERNELS_JAX); git ls-files --cached --others --exclude-standard \
	-- $(COMPILERS_INPUTS) | LC_ALL=C sort | git hash-object --stdin-paths; } | git hash-object --stdin)
PASSED_HASH_FILE := benchmarks/compiled/passed.hash

# Commit the file that this writes, and CI skips these checks until one of their inputs changes.
check-compilers: $(if $(filter v%,$(CHIPS)),tpu-check-short) counts-short kernel-counts-short kernel-check
	$(if $(COUNTS),,echo $(COMPILERS_HASH) > $(PASSED_HASH_FILE))

check-compilers-if-changed:
	@if grep -qsxF "$(COMPILERS_HASH)" $(PASSED_HASH_FILE); then \
		echo "The compilers' checks are skipped: they passed on the same inputs, says $(PASSED_HASH_FILE)."; \
	else $(MAKE) check-compilers; fi

# Options go in COUNTS, such as COUNTS="--program sample --dtype bfloat16 --explain".
counts: $(COMPILERS) stacks $(RECORDING)
	$(COMPILED) $(COUNTS)

counts-short: $(COMPILERS) $(RECORDING)
	$(COMPILED) --short $(COUNTS)

kernel-counts: $(COMPILERS) $(RECORDING)
	$(COMPILED) --kernels $(COUNTS)

kernel-counts-short: $(COMPILERS) $(RECORDING)
	$(COMPILED) --kernels --short $(COUNTS)

# The JAX that tpu-inference pins, which is also the oldest that has the GPU's kernels, and the latest.
KERNELS_JAX ?= 0.11.2 $(COMPILERS_JAX)

kernel-check: $(foreach version,$(KERNELS_JAX),$(call compilers,$(version)))
	set -e; for version in $(KERNELS_JAX); do $(call compiled,$$version) --acceptance; done

tpu-check: $(COMPILERS)
	$(COMPILED) --structure

tpu-check-short: $(COMPILERS)
	$(COMPILED) --structure --short

# The first use downloads and runs a model, which the compilers' environment cannot do.
recorded-logits: $(RUNTIME)
	@JAX_PLATFORMS=cpu $(PYTHON) -c 'from benchmarks.record_logits import recorded_logits; recorded_logits(1, 1)'

# The device half needs no more than these, and is imported from this folder. Of CUDA, it needs only ptxas,
# and nvdisasm for the kernels' dumps.
.venv-compilers-%/.gpu: benchmarks/compiled/compiled.mk
	$(PYTHON3) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile jax==$* 'jaxtyping>=0.3' \
		jax-cuda13-plugin==$* jax-cuda13-pjrt==$* 'nvidia-cuda-nvcc==13.*' 'nvidia-cuda-nvdisasm==13.*'
	touch $@

.venv-compilers-%/.tpu: .venv-compilers-%/.gpu
	$(@D)/bin/pip install --quiet --no-compile 'jax[tpu]==$*'
	touch $@
