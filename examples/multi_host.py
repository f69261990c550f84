"""Sampling with the vocabulary split over several processes. Start it once for each:

    python examples/multi_host.py 127.0.0.1:9911 2 0 &
    python examples/multi_host.py 127.0.0.1:9911 2 1

Every process makes the same calls with the same parameters, and reads the same tokens.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jax_sampling as js

VOCAB_SIZE, STEPS = 1_000, 6
PARAMS = [
    js.SamplingParams(temperature=0),
    js.SamplingParams(top_k=50, repetition_penalty=1.3, seed=7),
    js.SamplingParams(top_p=0.9),  # No seed: all processes take the first one's fresh seed.
    js.SamplingParams(top_p=0.9),
]


def model(token_ids):
    """Stands in for a forward pass."""
    return ((token_ids[:, None] + 1) * jnp.arange(VOCAB_SIZE) * 7_919 % 1_009) / 128


def generate(params, logits_sharding=None):
    """Returns each row's tokens and its seed."""
    sampler = js.Sampler(
        VOCAB_SIZE, penalizers=[js.penalizers.CountPenalties()], logits_sharding=logits_sharding
    )
    forward = jax.jit(model, out_shardings=logits_sharding)
    state = sampler.init(params, prompt_ids=[[1]] * len(params))
    steps = [np.ones(len(params), np.int32)]
    for _ in range(STEPS):
        token_ids = sampler.sample(state, forward(steps[-1])).token_ids
        state = sampler.update(state, token_ids)
        steps.append(np.asarray(token_ids))  # Outputs are replicated, so each process has them all.
    return {"token_ids": np.transpose(steps[1:]).tolist(), "seeds": js.seeds_to_ints(state.seeds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("coordinator", help="the address and port at which process 0 listens")
    parser.add_argument("num_processes", type=int)
    parser.add_argument("process_id", type=int)
    options = parser.parse_args()
    jax.distributed.initialize(
        options.coordinator,
        options.num_processes,
        options.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=options.coordinator,
    )
    # Each process holds some columns of every row, and splits the rows over its own devices.
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (options.num_processes, -1)), ("model", "data"))
    params = PARAMS * jax.local_device_count()
    print(json.dumps(generate(params, NamedSharding(mesh, PartitionSpec("data", "model")))))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
