"""A tokenizer as llguidance wants it."""

import llguidance

from jax_sampling._util.token_lookups import Tokenizer, cache_by_tokenizer, speller_of


class Vocabulary:
    """Its EOS is an extra id past the tokenizer's last.

    The real stop ids differ from request to request, so they are put into each mask afterwards, and one trie
    serves all. llguidance finds only special tokens by name, so a grammar's `named_ids` count as special.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, named_ids: frozenset[int]) -> None:
        self.size = self.eos_token_id = len(tokenizer.token_bytes)
        self.tokens = [*tokenizer.token_bytes, b"<end of the grammar>"]
        self.never_text = named_ids.union(tokenizer.special_token_ids)
        self.special_token_ids = [*self.never_text, self.eos_token_id]
        self.speller = speller_of(tokenizer)

    def __call__(self, text: str | bytes) -> list[int]:
        """Spells forced text."""
        if isinstance(text, bytes):
            raise TypeError("text must be a string")  # This is how llguidance learns to pass strings.
        return self.speller.spell(text.encode(), self.never_text)


@cache_by_tokenizer(4)
def vocabulary_and_trie(
    tokenizer: Tokenizer, named_ids: frozenset[int]
) -> tuple[Vocabulary, llguidance.LLTokenizer]:
    vocabulary = Vocabulary(tokenizer, named_ids)
    return vocabulary, llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary))
