"""Small tokenizers from the `tokenizers` library, in the manner of real ones, behind the bare protocol."""

import functools
import json

import tokenizers

from tests.models.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer

WORDS = ["ID", "20", "24", "yes", "think", "</", "name", '{"', '":', "bad", " bad", " yes", " ID", " think"]
CHARACTERS = [*map(chr, range(32, 127)), "é", "語"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SENTENCEPIECE = ["llama2", "mistral", "llama2 with added", "mistral with added"]
KINDS = [*SENTENCEPIECE, "qwen3"]


class LibraryTokenizer:
    def __init__(self, specification, token_bytes):
        self.pieces = [*specification["model"]["vocab"]]
        self.pieces += [t["content"] for t in specification["added_tokens"] if t["id"] >= len(self.pieces)]
        self.token_bytes = [*token_bytes, *(piece.encode() for piece in self.pieces[len(token_bytes) :])]
        self.special_token_ids = frozenset(t["id"] for t in specification["added_tokens"] if t["special"])
        self.eos = max(self.special_token_ids)
        backend = tokenizers.Tokenizer.from_str(json.dumps(specification))
        self._backend = backend if tokenizers.__version__.startswith("0.") else backend.compile()

    def encode(self, text, *, add_special_tokens=True):
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def ids(self, *pieces):
        return [self.pieces.index(piece) for piece in pieces]

    def show(self, token_ids):
        return [self.pieces[i] for i in token_ids]

    def text(self, token_ids):
        return b"".join(self.token_bytes[i] for i in token_ids).decode()


@functools.cache
def tokenizer_like(kind):
    """Llama 2 prepends "▁" in its normalizer, and Mistral in Metaspace. Qwen3 is byte-level, with NFC."""
    if kind == "qwen3":
        specification = byte_level_tokenizer() | {"normalizer": {"type": "NFC"}}
        pieces = _add_words(specification, list(specification["model"]["vocab"])[:256], "Ġ")
        _add_tokens(specification, ["<|im_start|>", "<|im_end|>"], ADDED, [])
        words = (piece.replace("Ġ", " ").encode() for piece in pieces[256:])
        return LibraryTokenizer(specification, [*(bytes([byte]) for byte in range(256)), *words])
    specification = sentencepiece_tokenizer()
    if kind.startswith("mistral"):
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        specification |= {"normalizer": None, "pre_tokenizer": metaspace}
    characters = [character.replace(" ", "▁") for character in CHARACTERS]
    pieces = _add_words(specification, [*list(specification["model"]["vocab"])[:259], *characters], "▁")
    _add_tokens(specification, [], ADDED if kind.endswith("added") else [], specification["added_tokens"])
    token_bytes = [piece.replace("▁", " ").encode() for piece in pieces]
    token_bytes[3:259] = [bytes([byte]) for byte in range(256)]
    return LibraryTokenizer(specification, token_bytes)


def _add_words(specification, pieces, space):
    merges = []
    for word in WORDS:
        steps = [(space, word[1:])] if word[0] == " " else [(word[:i], word[i]) for i in range(1, len(word))]
        merges += [step for step in steps if step not in merges]
    pieces = [*pieces, *map("".join, merges)]
    specification["model"] |= {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges}
    return pieces


def _add_tokens(specification, special, ordinary, kept):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    numbered = enumerate([*special, *ordinary], len(specification["model"]["vocab"]))
    added = [{"id": i, "content": text, "special": text in special, **flags} for i, text in numbered]
    specification["added_tokens"] = [*kept, *added]
