"""What an automaton costs at 151,936 tokens: to compile, to hold, and for each step.

    python -m benchmarks.automata [--tokenizer MODEL]

Without a model's tokenizer, the vocabulary is made up, with lengths and punctuation like Qwen's.
A floor is one read of the batch's float32 logits.
"""

import argparse
import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np

import jax_sampling as js
from jax_sampling._util.timing import Step, interleave
from jax_sampling.controllers import JsonSchema
from jax_sampling_models import Tokenizer
from jax_sampling_models.files import Checkpoint

VOCAB_SIZE, ROWS, STEPS = 151_936, 32, 64


@dataclasses.dataclass(eq=False)
class MadeUpTokenizer:
    token_bytes: list[bytes]
    special_token_ids: frozenset[int]

    @classmethod
    def of_size(cls, size):
        rng = np.random.default_rng(0)
        pieces = dict.fromkeys(bytes([byte]) for byte in range(256))
        pieces |= dict.fromkeys(byte * n for byte in (b" ", b"-", b"=", b"*") for n in range(2, 129))
        kinds = [
            ("etaoinshrdlcumwfgypbvkjxqz", 7, 0.66),
            ("".join(map(chr, range(0x4E00, 0x5A00))), 2, 0.2),
            ("".join(map(chr, range(0x430, 0x450))), 4, 0.08),
            (".,)(\";\n:{}[]\\'/", 3, 0.06),
        ]
        while len(pieces) < size:
            for letters, mean_length, share in kinds:
                lengths = 1 + rng.poisson(mean_length - 1, int(10_000 * share))
                weights = 1 / np.arange(2, len(letters) + 2)
                text = "".join(rng.choice(list(letters), lengths.sum(), p=weights / weights.sum()))
                for end, length in zip(np.cumsum(lengths).tolist(), lengths.tolist(), strict=True):
                    pieces[(" " * (end % 2) + text[end - length : end]).encode()] = None
        return cls([*list(pieces)[: size - 1], b"<eos>"], frozenset([size - 1]))


def record(string, **options):
    kinds = [
        string,
        {"type": "integer", "minimum": 0, "maximum": 500},
        {"type": "number"},
        {"type": "boolean"},
        {"enum": ["low", "medium", "high"]},
        {"type": "array", "items": string},
    ]
    fields = {f"field_{i}_{'abcdefg'[i % 7] * 3}": kinds[i % len(kinds)] for i in range(30)}
    return JsonSchema({"type": "object", "properties": fields, "required": [*fields], **options})


def floors(automaton, vocab_size):
    """For `bitmask` and `advance` together, in a loop on the device, along random allowed tokens."""
    rng, start = np.random.default_rng(0), automaton.start(np.zeros(ROWS, np.int32))
    nodes, visited = start, []
    for _ in range(STEPS):
        allowed = np.unpackbits(np.asarray(automaton.bitmask(nodes)).view(np.uint8), 1, bitorder="little")
        token_ids = jnp.array([rng.choice(np.flatnonzero(row.view(bool))) for row in allowed], jnp.int32)
        visited.append((nodes, token_ids))
        nodes = automaton.advance(nodes, token_ids)
        nodes = jnp.where(automaton.is_finished(nodes), start, nodes)
    visited = jax.tree.map(lambda *steps: jnp.stack(steps), *visited)

    @jax.jit
    def steps(automaton, visited):
        def step(masks, inputs):  # The barrier keeps XLA from dropping all masks but the last.
            return jax.lax.optimization_barrier((automaton.bitmask(inputs[0]), automaton.advance(*inputs)))

        return jax.lax.scan(step, automaton.bitmask(visited[0][0]), visited)

    logits, read = jnp.asarray(rng.normal(size=(ROWS, vocab_size)), jnp.float32), jax.jit(lambda x: x.max(1))
    contenders = {
        "automaton": Step(lambda: jax.block_until_ready(steps(automaton, visited))),
        "floor": Step(lambda: read(logits).block_until_ready()),
    }
    timings = interleave(contenders, seconds=1.5)
    return np.median(timings["automaton"].rounds / STEPS / timings["floor"].rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokenizer", help="a model's name or folder")
    if folder := parser.parse_args().tokenizer:
        tokenizer = Tokenizer(Checkpoint.find(folder, None))
    else:
        tokenizer = MadeUpTokenizer.of_size(VOCAB_SIZE)
    size, eos = len(tokenizer.token_bytes), [max(tokenizer.special_token_ids)]
    items = np.random.default_rng(0).integers(4_096, size=(1_000_000, 4)) + 4_096 * np.arange(1, 5)

    def compiling(grammar):
        return lambda: js.Automaton.compile([grammar], tokenizer, eos_token_ids=eos)

    string, short = {"type": "string"}, {"type": "string", "maxLength": 40}
    cases = {
        "30 fields, with the vocabulary's index": compiling(record(string, additionalProperties=False)),
        "30 fields, strings up to 40 characters": compiling(record(short, additionalProperties=False)),
        "30 fields, and any others": compiling(record(string)),
        "A million sequences of 4 ids": lambda: js.Automaton.from_sequences(
            items, vocab_size=size, eos_token_ids=eos
        ),
    }
    jnp.zeros(1).block_until_ready()
    print(f"{size:,} tokens, {ROWS} rows, on {jax.devices()[0].device_kind}\n")
    print("| Constraint | Seconds to compile | MB | States | Masks | Floors a step |\n" + "| --- " * 6 + "|")
    for name, build in cases.items():
        started = time.perf_counter()
        automaton = jax.block_until_ready(build())
        seconds, used = time.perf_counter() - started, automaton.capacity
        print(
            f"| {name} | {seconds:.2f} | {automaton.nbytes / 1e6:.1f} | {used.states:,} | {used.masks:,} "
            f"| {floors(automaton, size):.2f} |"
        )


if __name__ == "__main__":
    main()
