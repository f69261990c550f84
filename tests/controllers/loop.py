"""A tokenizer and a small NumPy loop around ControllerRunner, as an outside stack would write it."""

import dataclasses
import zlib

import numpy as np

from jax_sampling.controllers import ControllerRunner
from jax_sampling.params import SamplingParams


class PieceTokenizer:
    """Takes the longest piece at each point, special ones included, as real tokenizers do."""

    def __init__(self, pieces, special=()):
        self.token_bytes = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
        self.special_token_ids = frozenset(special)

    def encode(self, text, *, add_special_tokens=True):
        data, ids = text.encode(), []
        while data:
            fitting = [i for i, piece in enumerate(self.token_bytes) if data.startswith(piece)]
            ids.append(max(fitting, key=lambda i: len(self.token_bytes[i])))
            data = data[len(self.token_bytes[ids[-1]]) :]
        return ids

    def decode(self, ids):
        return b"".join(self.token_bytes[i] for i in ids if i not in self.special_token_ids).decode()


EOS = 256
WORDS = ["<eos>", '{"', '":', '",', ' "', '"}', "name", "true", "false", "null", "ab", "  ", "</", "think"]
TEXT = PieceTokenizer([bytes([byte]) for byte in range(256)] + WORDS, special=[EOS])
DIGITS = PieceTokenizer("0123456789")


def unpack(bitmask, size):
    return np.unpackbits(np.ascontiguousarray(bitmask).view(np.uint8), bitorder="little")[:size].astype(bool)


def noise(seed, size=None, favour=None):
    """Logits that depend on the seed, the output so far and the attempt alone."""

    def logits(output_ids, attempt):
        rng = np.random.default_rng([seed, attempt, zlib.crc32(repr(output_ids).encode())])
        values = rng.gumbel(size=size or len(TEXT.token_bytes))
        for token_id, bonus in (favour or {}).items():
            values[token_id] += bonus
        return values

    return logits


def prefer(*token_ids, size=10):
    """Logits that always rank these ids first."""
    values = np.zeros(size)
    values[list(token_ids)] = np.arange(len(token_ids), 0, -1)
    return lambda output_ids, attempt: values


@dataclasses.dataclass
class Result:
    token_ids: list = dataclasses.field(default_factory=list)
    reason: str | None = None
    error: str | None = None
    attempt: int = 0
    edits: list = dataclasses.field(default_factory=list)


def run(controllers, logits, tokenizer=DIGITS, *, eos=(), prompt=(0,), drafter=None, limits=None, **fields):
    """Greedy decoding of one sequence for each controller. Returns the results by (index, *branches)."""
    params = SamplingParams(**{"max_tokens": 8, **fields})
    runner = ControllerRunner(tokenizer, eos_token_ids=eos, limits=limits)
    stops = {*params.stop_token_ids, *(() if params.ignore_eos else eos)}
    results = {(index,): Result() for index in range(len(controllers))}
    for key, controller in zip(results, controllers, strict=True):
        runner.start([key], controller, prompt, params)
    while keys := [key for key, result in results.items() if result.reason is None]:
        drafts = {key: drafter(results[key].token_ids) if drafter else [] for key in keys}
        runner.prepare(keys, drafts)
        runner.wait(0.01)
        plan = runner.collect(keys, num_drafts=4)
        drawn = np.full((len(keys), 5), -1)
        for row in np.flatnonzero(plan.samples):
            tokens = _draw(plan, row, logits, results[keys[row]], drafts[keys[row]])
            drawn[row, : len(tokens)] = tokens
        for key, edit in runner.resolve(plan, drawn).items():
            result = results[key]
            _apply(edit, result, stops, params.max_tokens)
            if edit.branches > 1:
                new_keys = [(*key, len(result.edits), branch) for branch in range(1, edit.branches)]
                runner.fork(key, new_keys)
                results.update((new, Result(list(result.token_ids))) for new in new_keys)
            if result.reason:
                runner.finish(key, result.reason, len(result.token_ids))
    runner.flush()
    assert len(runner) == 0
    return results


def run_one(controller, logits, *arguments, **options):
    (result,) = run([controller], logits, *arguments, **options).values()
    return result


def _draw(plan, row, logits, result, drafts):
    tokens = []
    for position in range(plan.draft_counts[row] + 1):
        values = logits(result.token_ids + tokens, result.attempt)
        if plan.bias is not None:
            values = values + plan.bias[row, position]
        if plan.bitmask is not None:
            values = np.where(unpack(plan.bitmask[row, position], len(values)), values, -np.inf)
        if values.max() == -np.inf:
            break
        tokens.append(int(values.argmax()))
        if tokens != drafts[: len(tokens)]:
            break
    return tokens


def _apply(edit, result, stops, max_tokens):
    result.edits.append(edit)
    result.reason, result.error = edit.finish_reason, edit.error
    result.attempt += edit.new_attempt
    del result.token_ids[len(result.token_ids) - edit.backtrack :]
    for token_id in edit.token_ids:
        result.token_ids.append(token_id)
        if token_id in stops or len(result.token_ids) == max_tokens:
            result.reason = "stop" if token_id in stops else "length"
            break
