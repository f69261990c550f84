# Device time on an NVIDIA GPU, beside vLLM and FlashInfer. Included by the Makefile.

GPU_ENV := .venv-gpu

.PHONY: bench-gpu

# Options go in BENCH, such as BENCH="--rows 32 --workloads top_k,top_p". FlashInfer builds its kernels on
# first use, which needs nvcc and takes up to 40 minutes.
bench-gpu: $(GPU_ENV)/.installed
	PATH="$(CURDIR)/$(GPU_ENV)/bin:$$PATH" VLLM_NO_USAGE_STATS=1 $(GPU_ENV)/bin/python -m benchmarks.gpu $(BENCH)

# A peer that cannot be installed is skipped. vLLM needs Python 3.14 or older: make bench-gpu PYTHON3=python3.14
# Each package has its own step, since vLLM pins an older FlashInfer and an older llguidance.
$(GPU_ENV)/.installed: pyproject.toml
	$(PYTHON3) -m venv $(GPU_ENV)
	-$(GPU_ENV)/bin/pip install --quiet vllm==0.36.0
	-$(GPU_ENV)/bin/pip install --quiet --no-warn-conflicts flashinfer-python==0.7.8
	$(GPU_ENV)/bin/pip install --quiet --no-warn-conflicts --editable '.[cuda,plots]'
	touch $@
