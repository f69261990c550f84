"""Real logits for the benchmarks, recorded from SmolLM2-135M-Instruct by the project's own model code.

The recording is made on first use and kept in the user's cache folder; reading it needs only NumPy.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain how vaccines train the immune system.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 180 km in 2.5 hours. Work out its speed step by step.",
    "Give me a recipe for lentil soup.",
    "Write a poem about the first snow of winter.",
    "What caused the fall of the Western Roman Empire?",
    "Draft an email asking my landlord to repair the heating.",
    "Describe three fictional people as a JSON list with name, age and job.",
    "Plan a three-day trip to Lisbon.",
    "Compare cats and dogs as pets for a small flat.",
    "Réponds en français : pourquoi le ciel est-il bleu ?",
    "I can't sleep before exams. What should I do?",
    "Brainstorm ten names for a bicycle repair shop.",
    "Write an SQL query for each customer's latest order, and explain it.",
    "Summarize the plot of Hamlet.",
)
ROWS_PER_PROMPT = 16
STRIDE = 6
HEAD = 0.25
"""Widening draws from below this share of the highest logits, so that it adds no likely tokens."""


def recorded_logits(rows: int, width: int, dtype: str = "float32", seed: int = 0) -> np.ndarray:
    """A [rows, width] array of recorded rows, each with its columns in a random order.

    A wider row is filled up with values drawn from its own tail, and a narrower one keeps its highest values.
    The rows are a random choice, which repeats only once all 256 are used.
    """
    if rows < 1 or width < 1:
        raise ValueError(f"rows and width must be at least 1, not {rows} and {width}")
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)
    recording = _recording()
    rng = np.random.default_rng(seed)
    logits = np.empty((rows, width), dtype)
    for row, index in enumerate(np.resize(rng.permutation(len(recording)), rows)):
        descending = np.sort(recording[index])[::-1]
        filler = rng.choice(descending[int(HEAD * len(descending)) :], max(width - len(descending), 0))
        logits[row] = rng.permutation(np.concatenate([descending[:width], filler]))
    return logits


def _recording() -> np.ndarray:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax_sampling"
    path = folder / "smollm2-135m-instruct-logits-v1.npy"
    if not path.exists():
        logits = _record()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            np.save(file, logits)
        os.replace(file.name, path)  # So that an interrupted run leaves no half recording.
    return np.load(path, mmap_mode="r")


def _record() -> np.ndarray:
    """Samples an answer to each prompt at temperature 1, and keeps every STRIDE-th step's logits.

    An answer that ends is started afresh, so every row comes from text that the model would really write.
    """
    from jax_sampling_models import load

    model = load(MODEL)
    rng = np.random.default_rng(0)
    chats = [model.tokenizer.render_chat([{"role": "user", "content": prompt}]) for prompt in PROMPTS]
    prompts = [model.tokenizer.encode(chat, add_special_tokens=False) for chat in chats]
    slots = np.arange(len(prompts))
    lengths = np.array([len(prompt) for prompt in prompts])
    steps = ROWS_PER_PROMPT * STRIDE

    cache = model.init_cache(len(prompts), int(lengths.max()) + steps)
    prompt_positions = np.concatenate([np.arange(length) for length in lengths])
    logits, cache = model.forward(
        cache, np.concatenate(prompts), np.repeat(slots, lengths), prompt_positions, lengths.cumsum() - 1
    )
    positions = lengths
    recorded = []
    for step in range(steps):
        values = np.asarray(logits)
        recorded.append(values[(step + slots) % STRIDE == 0])
        tokens = np.argmax(values + rng.gumbel(size=values.shape), axis=-1)
        ended = np.isin(tokens, model.eos_token_ids)
        tokens = np.where(ended, [prompt[-1] for prompt in prompts], tokens)
        positions = np.where(ended, lengths - 1, positions)
        logits, cache = model.forward(cache, tokens, slots, positions, slots)
        positions = positions + 1
    return np.concatenate(recorded)
