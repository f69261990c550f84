"""Small forms of the faults that users of other samplers have reported, each with and without `jit`.

Short rows are filled up with -inf, so that the cases share a few programs.
"""

import dataclasses

import chex
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sampling import SamplingParams, Status
from tests import oracle
from tests.sampler import setups
from tests.sampler.setups import (
    BARE,
    BARE_ROWS,
    EOS,
    FULL,
    ODD,
    PADDED,
    ROWS,
    TRIALS,
    WIDE,
    WIDE_ROWS,
    WIDTH,
    column,
    seeded,
    spread,
)
from tests.sampler.statistics import assert_drawn_from

variants = chex.variants(with_jit=True, without_jit=True)
GREEDY = SamplingParams(temperature=0)


def _sample(state, logits, bitmask, bias, temperature):
    sampler = setups.FULL_ON["cpu"]
    return sampler.sample(state, logits, bitmask, bias=bias, temperature=temperature, max_logprobs=setups.TOP)


def _sample_processed(state, logits):
    return setups.BARE_ON["accelerator"].sample(state, logits, max_logprobs=setups.TOP)


def _sample_padded(state, logits):
    return PADDED.sample(state, logits, max_logprobs=8)


def _penalties(state, logits, bitmask, bias):
    return setups.FULL_ON["cpu"].apply_penalties(state, logits, bitmask=bitmask, bias=bias)


class Cases(chex.TestCase):
    def sample(self, state, logits, allowed=None):
        bitmask, bias, temperature, _ = setups.options(ROWS).values()
        for row, ids in (allowed or {}).items():
            bitmask[row] = oracle.pack_bitmask(np.isin(np.arange(WIDTH), ids))
        return self.variant(_sample)(state, spread(logits, (ROWS, WIDTH)), bitmask, bias, temperature)

    def decode(self, params, logits, steps):
        """The tokens of each request, `[requests, steps]`."""
        state = FULL.init(params, num_rows=ROWS)
        sample = lambda state, _: self.sample(state, logits)  # noqa: E731
        return setups.draws(FULL, state, logits, steps, sample).T[: len(params)]

    def processed(self, logits, **fields):
        state = BARE.init(seeded(SamplingParams(**fields), BARE_ROWS))
        return self.variant(_sample_processed)(state, spread(logits, (BARE_ROWS, BARE.logits_width)))

    def kept(self, logits, **fields):
        """The tokens that are reported to have mass, which must also be those that are drawn."""
        listed = set(self.processed(logits, **fields).top_token_ids[0].tolist()) - {-1}
        assert set(self.decode(seeded(SamplingParams(**fields), ROWS), logits, 12).flat) == listed
        return listed

    def padded(self, params, logits):
        state = PADDED.init(seeded(params, BARE_ROWS))
        return self.variant(_sample_padded)(state, spread(logits, (BARE_ROWS, 8), np.float16))

    def penalties(self, state, logits):
        edited = self.variant(_penalties)(state, spread(logits, (ROWS, WIDTH)), **setups.masks(ROWS))
        return np.asarray(edited)[:, : len(logits)]

    def verify(self, params, target, draft_ids, proposal):
        """The first token of each trial."""
        logits = spread(np.log(target), (TRIALS, 3, 4))
        drafts = np.stack([draft_ids, np.full(TRIALS, -1)], -1).astype(np.int32)
        verify = self.variant(setups.TINY_ON["accelerator"].verify)
        out = verify(setups.trials(params), logits, drafts, spread(np.log(proposal), (TRIALS, 2, 4)))
        return np.asarray(out.token_ids[:, 0])

    @variants
    def test_reused_noise(self):
        counts = np.bincount(self.decode([SamplingParams()], [0, 0, 0, 0], 400)[0], minlength=4)
        assert len(counts) == 4 and np.abs(counts - 100).max() < 55  # Over six standard deviations.

    @variants
    def test_seed_and_neighbours(self):
        (alone,) = self.decode([SamplingParams(seed=7)], [0] * 8, 16)
        others = [SamplingParams(top_k=3), GREEDY, SamplingParams(top_p=0.5, frequency_penalty=1)]
        beside = self.decode([*others, SamplingParams(seed=7), *others], [0] * 8, 16)
        assert beside[3].tolist() == alone.tolist()
        assert len(set(alone)) > 3

    @variants
    def test_seed_zero(self):
        first, second, third, fourth = (
            self.decode([SamplingParams(seed=seed)], [0] * 100, 16)[0].tolist() for seed in (0, 0, None, None)
        )
        assert first == second
        assert third != fourth

    @variants
    @pytest.mark.slow
    @pytest.mark.optimized
    def test_far_tail(self):
        logits = jnp.asarray(spread([0] + [-20] * 131_072, (WIDE_ROWS, WIDE.logits_width)))
        state, sample = WIDE.init([SamplingParams()] * WIDE_ROWS), self.variant(WIDE.sample)
        seeds = np.random.default_rng(self.variant.type.value).integers(2**32, size=(2_000, WIDE_ROWS, 2))
        drawn = [
            sample(dataclasses.replace(state, seeds=np.uint32(each)), logits).token_ids for each in seeds
        ]
        assert 1 <= np.count_nonzero(drawn) <= 10  # 3.2 are expected. test_distributions.py counts more.

    @variants
    def test_bad_row(self):
        logits = [[np.nan] * 4, [0, 1, 5, 2], [0, np.inf, 0, 0]]
        out = self.sample(FULL.init([GREEDY] * 3, num_rows=ROWS), logits)
        assert out.token_ids[:3].tolist() == [-1, 2, -1]
        assert out.status[:4].tolist() == [Status.NON_FINITE, Status.OK, Status.NON_FINITE, Status.EMPTY]

    @variants
    @pytest.mark.slow
    @pytest.mark.optimized
    def test_wide_nan(self):
        params = [
            GREEDY,
            SamplingParams(),
            SamplingParams(top_k=50),
            SamplingParams(top_p=0.9),
            GREEDY,
            GREEDY,
        ]
        for place in (0, 1, 127, 40_000, 65_535):
            logits = spread(np.random.default_rng(0).normal(size=65_536), (WIDE_ROWS, WIDE.logits_width))
            logits[:5, place] = np.nan
            out = self.variant(WIDE.sample)(WIDE.init(params), jnp.asarray(logits))
            assert out.status.tolist() == [Status.NON_FINITE] * 5 + [Status.OK]
            assert out.token_ids.tolist() == [-1] * 5 + [logits[5].argmax()]

    @variants
    def test_tiny_temperature(self):
        for temperature in (1e-4, 1e-38):
            out = self.padded(SamplingParams(temperature=temperature), [11, 12])
            assert out.token_ids.tolist() == [1] * BARE_ROWS

    @variants
    def test_nucleus_edge(self):
        logits = np.log([0.5, 0.25, 0.125, 0.125])
        assert [self.kept(logits, top_p=p) for p in (1e-9, 0.6, 1)] == [{0}, {0, 1}, {0, 1, 2, 3}]

    @variants
    def test_top_k_off(self):
        for k in (-1, 0, 4, 2**31):
            assert self.kept([1, 0.9, 0.8, 0.7], top_k=k) == {0, 1, 2, 3}

    @variants
    def test_ties(self):
        for logits, k, kept in (([20, 20, 3], 1, {0}), ([5, 4, 4, 4, 1], 2, {0, 1})):
            state = ODD.init(seeded(SamplingParams(top_k=k), BARE_ROWS))
            out = self.variant(ODD.sample)(state, spread(logits, (BARE_ROWS, ODD.vocab_size), jnp.bfloat16))
            assert set(out.token_ids.tolist()) == kept
            assert self.kept(logits, top_k=k) == kept

    @variants
    def test_temperature_first(self):
        assert self.kept(np.log([0.6, 0.3, 0.1]), temperature=0.5, top_p=0.7) == {0}

    @variants
    def test_top_k_then_top_p(self):
        assert self.kept(np.log([0.4, 0.3, 0.2, 0.1]), top_k=2, top_p=0.5) == {0}

    @variants
    def test_min_p(self):
        assert self.kept([-1, -2, -6], min_p=0.1) == {0, 1}

    @variants
    def test_padded_vocabulary(self):
        logits = [0, 1, 0, 0, 0, 9, 9, 9]
        assert self.padded(GREEDY, logits).token_ids.tolist() == [1] * BARE_ROWS
        out = self.padded(SamplingParams(), logits)
        assert 0 <= out.token_ids.min() < out.token_ids.max() < 5
        assert out.top_token_ids[0].tolist() == [1, 0, 2, 3, 4, -1, -1, -1]
        np.testing.assert_allclose(np.exp(out.top_logprobs).sum(-1), 1, rtol=1e-6)

    @variants
    def test_penalty_order(self):
        params = SamplingParams(repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25)
        state = FULL.init([params], [[1]], output_ids=[[0, 0]], num_rows=ROWS)
        assert self.penalties(state, [2, -1, 3])[0].tolist() == [-0.25, -2, 3]

    @variants
    def test_merge(self):
        merge, keep, update = map(self.variant, (FULL.merge, FULL.filter, FULL.update))
        counting = SamplingParams(frequency_penalty=1)
        joining = FULL.init(
            [counting, SamplingParams(), counting], output_ids=[[3, 3], [], []], num_rows=ROWS
        )
        a, b, c = (keep(joining, np.array([row])) for row in range(3))

        state = update(merge(merge(FULL.init([]), a), b), np.array([-1, -1]))
        lost = -self.penalties(keep(state, column([0, 1])), [0] * 5)
        assert lost[:2].tolist() == [[0, 0, 0, 2, 0], [0] * 5]
        state = merge(keep(state, np.array([1])), c)
        assert not self.penalties(keep(state, column([0, 1])), [0] * 5).any()
        assert state.output_lengths.tolist() == [0, 0]

    @variants
    def test_mixed_rows(self):
        state = FULL.init([SamplingParams(), GREEDY, SamplingParams()], num_rows=ROWS)
        assert self.sample(state, [0, 1, 5, 2], {0: [1], 2: [3]}).token_ids[:3].tolist() == [1, 2, 3]

    @variants
    def test_dead_end(self):
        state = FULL.init([SamplingParams(min_tokens=5)], output_ids=[[4]], num_rows=ROWS)
        out = self.sample(state, [0] * 5, {0: [EOS]})
        assert (out.token_ids[0], out.status[0]) == (2, Status.OK)

    @variants
    def test_logprob_modes(self):
        params = SamplingParams(temperature=0.5)
        raw = self.sample(FULL.init(seeded(params, ROWS)), [2, 0])
        outputs = raw, self.padded(params, [2, 0]), self.processed([2, 0], temperature=0.5)
        logprobs = [out.logprobs[out.token_ids.tolist().index(0)] for out in outputs]
        np.testing.assert_allclose(logprobs, [-0.127, -0.018, -0.018], atol=5e-4)

    @variants
    def test_kept_set(self):
        logits = np.log([0.5, 0.3, 0.2])
        out = self.processed(logits, top_p=0.7)
        assert self.kept(logits, top_p=0.7) == {0, 1}
        np.testing.assert_allclose(out.logprobs[out.token_ids.tolist().index(1)], -0.981, atol=5e-4)

    @variants
    def test_dry(self):
        params = SamplingParams(dry_multiplier=0.8, dry_base=1.75, dry_allowed_length=2)
        state = FULL.init([params], [[1, 2, 3]], output_ids=[[1, 2]], num_rows=ROWS)
        np.testing.assert_allclose(self.penalties(state, [0] * 5)[0], [0, 0, 0, -0.8, 0], rtol=1e-6)

    @variants
    def test_top_n_sigma(self):
        assert self.kept([4, 3, 0, 1, -np.inf], top_n_sigma=1) == {0, 1}
        # Sigma is 1.58, and id 1 is 1 below the top.
        assert [self.kept([4, 3, 0, 1, -np.inf], top_n_sigma=n) for n in (0.63, 0.64)] == [{0}, {0, 1}]

    @variants
    def test_xtc(self):
        assert self.kept(np.log([0.5, 0.3, 0.15, 0.05]), xtc_threshold=0.2, xtc_probability=1) == {1, 2, 3}

    @variants
    def test_draft_noise(self):
        target, proposal = [0.1, 0.45, 0.45], [0.6, 0.35, 0.05]
        drafts = np.random.default_rng(0).choice(3, TRIALS, p=proposal)
        assert_drawn_from(self.verify(SamplingParams(), target, drafts, proposal), np.array(target))

    @variants
    def test_draft_counts(self):
        state = FULL.init([SamplingParams(frequency_penalty=0.5, min_tokens=4)], num_rows=ROWS)
        assert self.penalties(state, [0] * 10)[0, EOS] == -np.inf
        state = self.variant(FULL.update)(state, np.tile(np.int32([4, 4, 4, 9]), (ROWS, 1)))
        assert self.penalties(state, [0] * 10)[0].tolist() == [0, 0, 0, 0, -1.5, 0, 0, 0, 0, -0.5]

    @variants
    def test_draft_and_min_p(self):
        certain = [1e-40, 1e-40, 1]
        drawn = self.verify(SamplingParams(min_p=0.2), [0.7, 0.25, 0.05], np.full(TRIALS, 2), certain)
        assert_drawn_from(drawn, np.array([14 / 19, 5 / 19, 0]))
