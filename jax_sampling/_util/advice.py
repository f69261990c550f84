"""The advice that ends a refusal, in terms that whoever reads it can act on.

Many refusals reach their reader as plain text, from another thread or within another message. So a front end
cannot reword them afterwards, and puts its own `Adviser` in charge before they are made.
"""

import contextlib
from collections.abc import Iterator


class Adviser:
    """Speaks to a caller in Python, who can pass any argument."""

    def raise_limit(self, owner: str, name: str, subject: str = "it") -> str:
        """For the limit `name`, which is an argument of the class `owner`."""
        return f"raise {subject} with {owner}({name}=...)"

    def waive_keyword(self, keyword: str) -> str:
        """For a keyword of a JSON Schema that cannot be enforced."""
        return f"pass ignore=[{keyword!r:.60}]"

    def unhandled_key(self, key: str) -> str:
        """For a key of an OpenAI request that is no sampling parameter. It follows "cannot be honoured"."""
        return f" by SamplingParams; if you act on it yourself, pass handled=[{key!r}]"

    def search_with_beams(self) -> str:
        return (
            "leave num_beams out of the generation config, and search with Engine.beam_search(beam_width=...)"
        )


_in_charge = Adviser()


def adviser() -> Adviser:
    return _in_charge


@contextlib.contextmanager
def advised_by(other: Adviser) -> Iterator[None]:
    """For all threads, since grammars and controllers run on their own."""
    global _in_charge
    earlier, _in_charge = _in_charge, other
    try:
        yield
    finally:
        _in_charge = earlier
