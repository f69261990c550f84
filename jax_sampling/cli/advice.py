"""What the library's refusals advise on the command line, where no Python argument can be passed."""

from jax_sampling._util.advice import Adviser

_LIMITS = {
    "max_batch_size": "raise it with --max-batch-size",
    "max_length": "raise it with --max-length",
    "max_logprobs": "raise it with --max-logprobs",
    "max_n": "spread the outputs over several requests",
}


class CommandLineAdviser(Adviser):
    def raise_limit(self, owner: str, name: str, subject: str = "it") -> str:
        return _LIMITS.get(name, "no flag raises that limit")

    def waive_keyword(self, keyword: str) -> str:
        name = f"{keyword:.60}"
        return f'add --json-schema-ignore {name}, or "json_schema_ignore": ["{name}"] on a line of a batch'

    def unhandled_key(self, key: str) -> str:
        return "; leave it out"

    def search_with_beams(self) -> str:
        return "search with generate --beam-width"
