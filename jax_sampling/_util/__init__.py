"""Small helpers that know nothing of sampling. Only `compile_notices` and `machine` load JAX."""
