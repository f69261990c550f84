"""The share of a folder's JSON Schemas that compile, of those that plain llguidance takes, and whether
random outputs are valid under them.

python -m benchmarks.schema_coverage FOLDER [--walks N]

`jsonschema` checks most formats only if its `format` extra is installed.
"""

import collections
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jsonschema
import llguidance
import numpy as np
import referencing
import typer

from jax_sampling.controllers import Context, JsonSchema, Step, Stop
from jax_sampling.params import SamplingParams

END = 256
CLOSERS = [*b'"]}', END]


class ByteTokenizer:
    token_bytes = (*(bytes([byte]) for byte in range(256)), b"<end>")
    special_token_ids = frozenset([END])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(i for i in ids if i != END).decode(errors="replace")


CONTEXT = Context(
    tokenizer=ByteTokenizer(), prompt_ids=(), params=SamplingParams(), stop_token_ids=frozenset([END])
)


def walk(grammar: JsonSchema, seed: int, max_bytes: int = 2_000) -> str | None:
    """A random output, or None if it does not end in time. The longer it gets, the more it tries to end."""
    rng, written, last = np.random.default_rng(seed), bytearray(), Step()
    grammar.check(CONTEXT)
    while len(written) < max_bytes:
        action = grammar.step(last)
        if isinstance(action, Stop):
            return written.decode()
        if (added := getattr(action, "token_ids", None)) is None:
            allowed = np.unpackbits(np.asarray(action.bitmask).view(np.uint8), bitorder="little")[: END + 1]
            weights = np.ones(END + 1)
            weights[128:END], weights[list(b"\\{[,")] = 0.1, 5 / (1 + len(written) / 100)
            weights[CLOSERS] = 0.5 + len(written) / 10 if rng.random() < 0.8 else 30
            added = [int(np.argmax(allowed * weights / rng.exponential(size=END + 1)))]
        if END in added:
            return written.decode()
        written += bytes(added)
        last = Step(added=tuple(added))
    return None


def faults(schema: Any, text: str) -> Iterator[str]:
    """What `jsonschema` finds wrong with an output. OpenAPI's `nullable`, which it lacks, allows null."""
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER, registry=referencing.Registry())
    for error in validator.iter_errors(json.loads(text)):
        if not (error.instance is None and error.schema.get("nullable")):
            yield f"{error.json_path!r:.100}: {error.message!r:.200}"


def main(folder: Path, walks: int = 3) -> None:
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for path in sorted(folder.rglob("*.json")):
        counts["files"] += 1
        try:
            schema = json.loads(path.read_text("utf-8-sig"))
        except ValueError:
            continue
        if llguidance.LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]})):
            continue
        counts["taken by llguidance"] += 1
        try:
            JsonSchema(schema).check(CONTEXT)
        except ValueError as error:
            print(f"{path.name}: {error}")
            continue
        counts["compiled"] += 1
        for seed in range(walks):
            counts[_outcome(path.name, schema, seed)] += 1
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    print(f"{counts['compiled'] / max(counts['taken by llguidance'], 1):.1%} compile")


def _outcome(name: str, schema: Any, seed: int) -> str:
    try:
        text = walk(JsonSchema(schema), seed)
    except ValueError as error:
        print(f"{name}, seed {seed}: {error}")
        return "walks failed"
    if text is None:
        return "walks unfinished"
    try:
        fault = next(faults(schema, text), None)
    except Exception as error:  # Such as a pattern that Python's `re` cannot read.
        print(f"{name}, seed {seed}: jsonschema cannot check it: {error!r:.100}")
        return "outputs unchecked"
    if fault:
        print(f"{name}, seed {seed}: invalid at {fault}")
    return "outputs invalid" if fault else "outputs valid"


if __name__ == "__main__":
    typer.run(main)
