"""A tree of drafts gives the output of plain decoding, as far as the tree holds it."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling import SamplingParams, Status
from tests.sampler import setups, strategies
from tests.sampler.comparisons import assert_close, assert_no_token
from tests.sampler.setups import BACKENDS, EOS, FULL, FULL_ON, ROWS, TOP, VOCAB_SIZE, on_host
from tests.sampler.sharding.meshes import sharding

K, DEPTH = 9, 4
ITEM_IDS = [each for each in strategies.COMMON_IDS if each != EOS]


def items():
    """Two thirds of the sequences of common tokens."""
    every = np.array(list(itertools.product(ITEM_IDS, repeat=DEPTH)))
    chosen = every[np.random.default_rng(0).random(len(every)) < 0.67]
    chosen = chosen[(chosen[:, 0] != chosen[:, 1]) | (chosen[:, 0] == 0)]
    return js.Automaton.from_sequences(chosen, vocab_size=VOCAB_SIZE, eos_token_ids=[EOS])


def decode_plainly(sampler, state, automaton, nodes, logits, bias):
    outputs, finished = [], []
    for depth in range(DEPTH + 1):
        arguments = {"bias": bias[:, depth], "temperature": np.full(ROWS, np.nan, np.float32)}
        out = sampler.sample(state, logits[:, depth], automaton.bitmask(nodes), max_logprobs=TOP, **arguments)
        state, nodes = FULL.update(state, out.token_ids), automaton.advance(nodes, out.token_ids)
        outputs.append(out)
        finished.append(state.finished)
    return jax.tree.map(lambda *steps: np.stack(steps, 1), *outputs), np.stack(finished, 1)


def random_tree(rng, wanted):
    """Drafts, their parents, and their paths. Many lie on the way to `wanted`, some of them twice."""
    paths, parents = [()], []
    for _ in range(K):
        open_ends = [at for at, path in enumerate(paths) if len(path) < DEPTH and -1 not in path]
        right = [at for at in open_ends if paths[at] == tuple(wanted[: len(paths[at])])]
        above = rng.choice(open_ends) if rng.random() < 0.5 else right[-1]
        is_right = rng.random() < 0.6
        token_id = wanted[len(paths[above])] if is_right else rng.choice([*strategies.COMMON_IDS, -1])
        paths.append((*paths[above], token_id))
        parents.append(above - 1)
    return [path[-1] for path in paths[1:]], parents, paths


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_random_trees_give_the_output_of_plain_decoding(backend):
    sampler, automaton, depths = FULL_ON[backend], items(), set()

    @settings(max_examples=20)
    @given(st.lists(strategies.rows(), min_size=ROWS - 1, max_size=ROWS), st.integers(0, 2**16))
    def check(rows, seed):
        rng = np.random.default_rng(seed)
        state = setups.state_of([row for row in rows if not row.finished])
        nodes = automaton.start(rng.choice([0, -1], ROWS))
        logits, _, bias = strategies.random_inputs(seed, ROWS, DEPTH + 1)
        plain, finished = decode_plainly(sampler, state, automaton, nodes, logits, bias)

        draft_ids, parents, paths = zip(*(random_tree(rng, own) for own in plain.token_ids), strict=True)
        # As from a model: a node off the path that plain decoding took has other logits.
        in_tree, _, tree_bias = strategies.random_inputs(seed + 1, ROWS, K + 1)
        for row, node in np.ndindex(ROWS, K + 1):
            if (path := paths[row][node]) == tuple(plain.token_ids[row, : len(path)]):
                in_tree[row, node], tree_bias[row, node] = logits[row, len(path)], bias[row, len(path)]
        bitmask = automaton.bitmask(automaton.walk(nodes, draft_ids, parents))
        tree = {"parents": parents, "max_depth": DEPTH, "bitmask": bitmask, "bias": tree_bias}
        out = on_host(sampler.verify(state, in_tree, draft_ids, max_logprobs=TOP, **tree))

        for row, wanted in enumerate(plain.token_ids):
            last = 0
            while tuple(wanted[: last + 1]) in paths[row] and wanted[last] >= 0 and not finished[row, last]:
                last += 1
            depths.add(last)
            assert_same_start(out, plain, row, last + 1)
            accepted = out.accepted_nodes[row].tolist()
            assert accepted[last:] == [-1] * (K + 1 - last)
            assert [draft_ids[row][node] for node in accepted[:last]] == wanted[:last].tolist()
            assert [parents[row][node] for node in accepted[:last]] == [-1, *accepted][:last]

    check()
    assert depths == set(range(DEPTH + 1))


def assert_same_start(out, plain, row, length):
    index = row, slice(length)
    for name in ("token_ids", "status", "ranks", "top_token_ids"):
        np.testing.assert_array_equal(getattr(out, name)[index], getattr(plain, name)[index], name)
    assert_close(out.logprobs[index], plain.logprobs[index])
    assert_close(out.top_logprobs[index], plain.top_logprobs[index])
    for position in range(length, K + 1):
        assert out.status[row, position] == Status.EMPTY
        assert_no_token(out, (row, position))


SMALL = js.Sampler(8, penalizers=[js.penalizers.CountPenalties()], truncations=(), logprobs_mode="penalized")
# Id 5 is the favourite until it has come twice, and then id 6 is. The cousins' 5s must not count.
LOGITS = np.tile(np.float32([0, 0, 0, 0, 0, 9, 7.5, 0]), (2, 7, 1))
DRAFT_IDS = np.int32([[6, 5, 5, 5, 5, 6], [5, 5, 6, -1, -1, -1]])
PARENTS = np.int32([[-1, -1, 0, 1, 3, 3], [-1, 0, 1, 2, 3, 4]])
GREEDY = [SamplingParams(temperature=0, frequency_penalty=1)] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "pallas_tpu"},
        {"logits_sharding": sharding("aa", P("x", "y"), x=2, y=4)},
        {"logits_sharding": sharding("ee", P("x", "y"), x=2, y=4)},
    ],
    ids=["kernels", "auto", "explicit"],
)
def test_a_node_sees_its_ancestors_alone(options):
    sampler = dataclasses.replace(SMALL, **options)
    out = sampler.verify(sampler.init(GREEDY), LOGITS, DRAFT_IDS, parents=PARENTS)
    assert out.token_ids.tolist() == [[5, 5, 6, 5, -1, -1, -1]] * 2
    assert out.accepted_nodes.tolist() == [[1, 3, 5, -1, -1, -1, -1], [0, 1, 2, -1, -1, -1, -1]]


@pytest.mark.parametrize("parents", [PARENTS, None], ids=["tree", "chain"])
def test_what_is_reported_is_what_sample_reports_along_the_path(parents):
    more = {"logprob_token_ids": [[6, 5], [0, -1]], "entropy": True, "max_kept": 3}
    draft_ids, state = DRAFT_IDS[[0 if parents is not None else 1, 1]], SMALL.init(GREEDY)
    out = on_host(SMALL.verify(state, LOGITS, draft_ids, parents=parents, **more))
    for position in range(5):
        logits = LOGITS[:, 0] if position < 4 else np.full((2, 8), -np.inf, np.float32)
        plain = SMALL.sample(state, logits, **more)
        for name in ("token_ids", "named_logprobs", "entropy", "kept"):
            own = jax.tree.map(lambda values, at=position: values[:, at], getattr(out, name))
            jax.tree.map(assert_close, own, getattr(plain, name))
        state = SMALL.update(state, plain.token_ids)


@pytest.mark.parametrize("depth", [8, 9, 20])
def test_the_deepest_node_of_a_wide_tree_counts_every_ancestor(depth):
    """Id 5 leads until it has come `depth` times."""
    logits = np.tile(np.float32([0, 0, 0, 0, 0, depth - 0.5, -9, -9]), (2, 21, 1))
    parents = np.tile(np.where(np.arange(20) < depth, np.arange(20) - 1, -1), (2, 1))
    out = SMALL.verify(SMALL.init(GREEDY), logits, np.full((2, 20), 5), parents=parents)
    assert out.token_ids[0].tolist() == [5] * depth + [0] + [-1] * (20 - depth)


@pytest.mark.parametrize(("penalties", "lengths"), [((0, 0), [21, 21]), ((0, 1), [21, 3])])
def test_ancestors_count_only_in_the_rows_that_have_a_penalty(penalties, lengths):
    logits = np.tile(np.float32([0, 0, 0, 0, 0, 2.5, -9, -9]), (2, 21, 1))
    state = SMALL.init([SamplingParams(temperature=0, frequency_penalty=each) for each in penalties])
    out = SMALL.verify(state, logits, np.full((2, 20), 5), parents=np.tile(np.arange(20) - 1, (2, 1)))
    assert (out.token_ids == 5).sum(1).tolist() == lengths


def test_on_a_device_a_bad_draft_and_all_below_it_are_padding():
    state, draft_ids = SMALL.init(GREEDY), jnp.int32([[5, 5, 6, -1, -1, -1], [5, -1, 5, 6, -1, -1]])
    parents = jnp.int32([[-1, 2, 1, -1, -1, -1], [-1, 0, 1, 2, -7, 99]])
    out = SMALL.verify(state, LOGITS, draft_ids, parents=parents)
    assert out.token_ids[:, :3].tolist() == [[5, 5, -1]] * 2
    assert out.accepted_nodes[:, :2].tolist() == [[0, -1]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parents": [[1, 0, -1]]}, r"parents\[0, 0\] is 1, but .* rules out a cycle"),
        ({"parents": [[0, -1, -1]]}, r"parents\[0, 0\] is 0, but .* rules out a cycle"),
        ({"parents": [[-1, -1, 1]]}, r"parents\[0, 2\] is 1, but that draft is padding"),
        ({"parents": [[-2, -1, -1]]}, r"parents\[0, 0\] is -2, but a parent must be a draft's index"),
        ({"parents": [[-1, -1]]}, r"parents must have shape \(1, 3\), got \(1, 2\)"),
        ({"parents": [[-1, -1, 0]], "max_depth": 1}, r"parents\[0, 2\] is 0, .* deeper than max_depth"),
        ({"parents": [[-1, -1, 0]], "max_depth": 0}, "max_depth, which is static, must be"),
        ({"max_depth": 2}, "max_depth is for trees, so it needs parents"),
        ({"parents": [[-1, -1, 0]], "draft_logprobs": LOGITS[:1, :3]}, "parents cannot go with draft_log"),
        ({"rejection": "block"}, "rejection='block' needs draft_logprobs"),
        ({"rejection": "tree"}, "rejection must be one of token, block, got 'tree'"),
    ],
)
def test_a_bad_tree_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        SMALL.verify(SMALL.init(GREEDY[:1]), LOGITS[:1, :4], [[5, -1, 5]], **options)
