"""Which token ids end a request's output."""

from collections.abc import Iterable

from jax_sampling.params.sampling_params import SamplingParams


def stop_ids(params: SamplingParams, eos_token_ids: Iterable[int]) -> tuple[int, ...]:
    """The request's own stop ids, and then the model's EOS ids unless it ignores those.

    >>> stop_ids(SamplingParams(stop_token_ids=[7]), [2])
    (7, 2)
    >>> stop_ids(SamplingParams(stop_token_ids=[7], ignore_eos=True), [2])
    (7,)
    """
    return (*params.stop_token_ids, *(() if params.ignore_eos else eos_token_ids))
