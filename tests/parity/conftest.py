"""No usage reports, and four simulated devices for the stacks' meshes."""

import os

import jax

os.environ["VLLM_NO_USAGE_STATS"] = "1"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
