"""The seeded draw in float64 NumPy: which token a row must give, or which few if rounding decides.

A draw is a race between blocks of ids, and then between the winner's tokens. Like `reference`, this is
written apart from the code that it checks.
"""

import numpy as np
from jaxtyping import Bool, Float64, Int, UInt32

from jax_sampling.cli.check_device import reference
from jax_sampling.cli.check_device.reference import Kept, Row, Values
from jax_sampling.params import SamplingParams

BLOCK = 128
DEAD_HEAT = 1e-3
"""Either of two speeds this close, relatively, may win. It leaves room for an approximate exp and log."""


def kept_bounds(params: SamplingParams, edited: Values) -> tuple[Kept, Kept]:
    """Those of `reference`, without sorting the tokens that top-k is sure to remove."""
    k = 1 if params.temperature < reference.GREEDY_BELOW else params.top_k
    shortens = 0 < k < len(edited) and not params.top_n_sigma  # That alone depends on the whole row.
    listed = edited >= (np.partition(edited, -k)[-k] if shortens else -np.inf)
    surely, possibly = np.zeros((2, len(edited)), bool)
    surely[listed], possibly[listed] = reference.kept_bounds(
        params, edited[listed], params.xtc_probability == 1
    )
    return surely, possibly


def possible_tokens(
    row: Row, edited: Values, bounds: tuple[Kept, Kept], seed: UInt32[np.ndarray, " 2"]
) -> set[int]:
    """Of a row with status OK. Nearly always there is one."""
    surely, possibly = bounds
    ids = np.flatnonzero(possibly)
    most = np.exp(reference.renormalised(row.params, edited[ids], possibly[ids]))
    least = most * surely[ids]
    key, blocks = _threefry(seed, len(row.output), 0), ids // BLOCK
    block_most, block_least = np.bincount(blocks, most), np.bincount(blocks, least)
    tokens = set()
    block_noise = _exponential(key, 0, np.arange(len(block_most)))
    for block in np.flatnonzero(_may_win(block_least, block_most, block_noise)):
        own = blocks == block
        tokens.update(ids[own][_may_win(least[own], most[own], _exponential(key, 1, ids[own]))].tolist())
    return tokens


def _may_win(
    least: Float64[np.ndarray, " n"], most: Float64[np.ndarray, " n"], noise: Float64[np.ndarray, " n"]
) -> Bool[np.ndarray, " n"]:
    """For entrants whose weights lie between these bounds."""
    return (most > 0) & (most / noise * (1 + DEAD_HEAT) >= (least / noise).max())


def _threefry(seed: UInt32[np.ndarray, " 2"], position: int, attempt: int) -> tuple[int, int]:
    """Threefry-2x32 with 20 rounds."""
    high, low = seed.tolist()
    keys = (high, low, high ^ low ^ 0x1BD11BDA)
    x, y = (position + high) % 2**32, (attempt + low) % 2**32
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = (x + y) % 2**32
            y = (y << bits | y >> (32 - bits)) % 2**32 ^ x
        x, y = (x + keys[group % 3]) % 2**32, (y + keys[(group + 1) % 3] + group) % 2**32
    return x, y


def _exponential(key: tuple[int, int], stream: int, ids: Int[np.ndarray, " n"]) -> Float64[np.ndarray, " n"]:
    first, second = map(np.uint32, key)
    counters = (ids * 8 + stream).astype(np.uint32)
    state = _mix(_mix(counters ^ first) + second)
    high, low = _mix(state ^ first), _mix(state + _mix(counters + second))
    return -np.log1p(-np.minimum((high + (low + 0.5) / 2**32) / 2**32, 1 - 2.0**-24))


def _mix(bits: UInt32[np.ndarray, " n"]) -> UInt32[np.ndarray, " n"]:
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
