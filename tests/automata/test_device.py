"""The methods under `jit`, `scan` and `verify`, on meshes, and in JAX's strict modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling.automata import Capacity
from jax_sampling.controllers import Choice, JsonSchema, Regex
from tests.automata.test_schemas import RECORD
from tests.automata.walks import OnHost
from tests.compilations import compilations
from tests.controllers.loop import DIGITS, EOS, TEXT, unpack
from tests.sampler.sharding.meshes import put, sharding
from tests.sampler.test_strict_modes import serialized, strictly

SIZE, ROWS = len(TEXT.token_bytes), 4
GRAMMARS = [Regex("(ab)+[0-9]{2}"), Choice(["true", "name"]), JsonSchema(RECORD)]
CAPACITY = Capacity(grammars=4, states=256, masks=96)
SAMPLER_OPTIONS = {"eos_token_ids": [EOS], "backend": "cpu", "truncations": (), "penalizers": ()}
PARAMS = [js.SamplingParams(seed=row) for row in range(ROWS)]


def compiled(grammars=GRAMMARS):
    return js.Automaton.compile(grammars, TEXT, eos_token_ids=[EOS], capacity=CAPACITY)


def items(sequences=("ab12", "abc", "b")):
    capacity = Capacity(states=16, masks=4)
    return js.Automaton.from_sequences(
        [*map(TEXT.encode, sequences)], vocab_size=SIZE, eos_token_ids=[EOS], capacity=capacity
    )


def everything(automaton, indices, token_ids):
    nodes = automaton.walk(automaton.start(indices), token_ids)
    return automaton.bitmask(nodes), automaton.is_finished(nodes), nodes


def tokens(*texts):
    return np.array([[*TEXT.encode(text), *[-1] * 5][:5] for text in texts], np.int32)


INDICES, TOKENS = np.array([0, 0, -1, 0], np.int32), tokens("ab12", "ab<eos>", "name", "x")


@pytest.mark.parametrize("make", [compiled, items])
def test_an_exported_program_takes_an_automaton(make):
    arguments = make(), INDICES, TOKENS
    results = serialized(everything, *arguments).call(*arguments)
    jax.tree.map(np.testing.assert_array_equal, results, everything(*arguments))


def test_the_device_follows_the_tables_as_the_other_tests_do():
    walkers = [OnHost(grammar) for grammar in GRAMMARS]
    walks = [[*next(walker.walks(1, seed=3)), EOS] for walker in walkers]
    token_ids = np.array([walk + [-1] * (max(map(len, walks)) - len(walk)) for walk in walks])
    masks, finished, _ = jax.device_get(everything(compiled(), [0, 1, 2], token_ids))
    for row, (walker, walk) in enumerate(zip(walkers, walks, strict=True)):
        state = walker.start
        for position, token_id in enumerate(walk):
            np.testing.assert_array_equal(unpack(masks[row, position], SIZE), walker.allowed(state))
            assert finished[row, position] == (position == len(walk) - 1)
            state = walker.after(state, TEXT.token_bytes[token_id])


@pytest.mark.parametrize("make", [compiled, items])
def test_finished_free_and_refused_rows(make):
    masks, finished, nodes = jax.device_get(everything(make(), INDICES, TOKENS))
    allowed = [np.flatnonzero(unpack(mask, SIZE)).tolist() for mask in masks[:, -1]]
    assert allowed == [[EOS], [], list(range(SIZE)), []]
    assert finished[:, -1].tolist() == [True, False, False, False]
    assert nodes.dtype == np.int32 and (nodes[2] == -1).all()


@pytest.mark.parametrize(
    ("pattern", "tokenizer", "eos"),
    [("1\n2", TEXT, ord("\n")), ("1x", DIGITS, 9)],
    ids=["a stop id within the text", "a character that no token spells"],
)
def test_a_row_at_a_dead_end_has_no_token(pattern, tokenizer, eos):
    automaton = js.Automaton.compile([Regex(pattern)], tokenizer, eos_token_ids=[eos])
    nodes, size = automaton.advance(automaton.start([0]), tokenizer.encode("1")), len(tokenizer.token_bytes)
    sampler = js.Sampler(size, **SAMPLER_OPTIONS | {"eos_token_ids": [eos]})
    out = sampler.sample(sampler.init(PARAMS[:1]), np.zeros((1, size), np.float32), automaton.bitmask(nodes))
    assert out.status.tolist() == [js.Status.NO_TOKEN] and automaton.is_finished(nodes).tolist() == [False]


def test_other_grammars_of_one_capacity_compile_nothing_and_appending_keeps_nodes():
    program = jax.jit(everything)
    before, _ = (program(each, INDICES, TOKENS) for each in (compiled(GRAMMARS[:1]), items()))
    with compilations() as events:
        after, *_ = (program(each, INDICES, TOKENS) for each in (compiled(), items(["other"])))
        unused = program(compiled(), np.array([3, 4, 99, 3], np.int32), TOKENS)
    assert not events and not np.asarray(unused[0]).any()
    jax.tree.map(np.testing.assert_array_equal, before, after)


def test_verify_gives_the_tokens_of_plain_decoding_in_a_scan():
    automaton, sampler = compiled(), js.Sampler(SIZE, **SAMPLER_OPTIONS)
    logits = np.float32(np.random.default_rng(0).normal(size=(4, ROWS, SIZE)))
    state, nodes = sampler.init(PARAMS), automaton.start([0, 1, 2, -1])

    def step(carry, logits):
        state, nodes = carry
        token_ids = sampler.sample(state, logits, automaton.bitmask(nodes)).token_ids
        return (sampler.update(state, token_ids), automaton.advance(nodes, token_ids)), token_ids

    (_, last), plain = jax.device_get(jax.jit(functools.partial(jax.lax.scan, step))((state, nodes), logits))
    assert b"".join(TEXT.token_bytes[i] for i in plain[:, 2]).startswith(b'{"n')
    drafts = plain.T[:, :3].copy()
    drafts[0, 1] = ord("!")  # Not allowed, so the masks after it are empty.
    out = sampler.verify(
        state, logits.swapaxes(0, 1), drafts, bitmask=automaton.bitmask(automaton.walk(nodes, drafts))
    )
    expected = plain.T.copy()
    expected[0, 2:] = -1
    for row in expected:
        row[1:][np.cumsum(row[:-1] == EOS) > 0] = -1
    got = np.asarray(out.token_ids)
    np.testing.assert_array_equal(np.where(expected < 0, -1, got), expected)
    assert (got[0, 2:] == -1).all() and np.asarray(out.status).max() == js.Status.EMPTY
    np.testing.assert_array_equal(np.asarray(automaton.walk(nodes, got))[2:, -1], last[2:])


@pytest.mark.parametrize("make", [compiled, items])
@pytest.mark.parametrize("types", ["aa", "ee", "ea", "shard_map"])
def test_rows_split_over_a_mesh(make, types):
    automaton, split = make(), sharding(types.replace("shard_map", "aa"), P("rows"), rows=2, vocab=2)
    program = everything
    if types == "shard_map":
        specs = {"in_specs": (P(), P("rows"), P("rows")), "out_specs": P("rows")}
        program = jax.shard_map(everything, mesh=split.mesh, **specs)
    got = jax.jit(program)(automaton, put(INDICES, split, "rows"), put(TOKENS, split, "rows"))
    jax.tree.map(np.testing.assert_array_equal, got, everything(automaton, INDICES, TOKENS))
    assert np.asarray(got[1])[:, -1].tolist() == [True, False, False, False]
    assert got[0].sharding.shard_shape(got[0].shape)[0] == ROWS // 2


def test_a_split_vocabulary_obeys_the_masks():
    automaton, split = compiled(), sharding("ee", P("rows", "vocab"), rows=2, vocab=2)
    sampler = js.Sampler(SIZE, logits_sharding=split, **SAMPLER_OPTIONS | {"backend": "accelerator"})
    logits = np.zeros((ROWS, SIZE), np.float32)
    logits[:, [ord("z"), *TEXT.encode('abname{"')]] = [90, 60, 60, 60]
    nodes = automaton.start(put(np.array([0, 1, 2, -1], np.int32), split, "rows"))
    out = sampler.sample(sampler.init(PARAMS), jax.device_put(logits, split), automaton.bitmask(nodes))
    assert np.asarray(out.token_ids).tolist() == TEXT.encode('abname{"z')
    finished = automaton.is_finished(automaton.advance(nodes, out.token_ids))
    assert np.asarray(finished).tolist() == [False, True, False, False]


@pytest.mark.parametrize("make", [compiled, items])
@pytest.mark.parametrize("x64", [False, True])
def test_strict_modes_and_vmap(make, x64):
    indices, token_ids = jnp.asarray(INDICES[:3]), jnp.asarray(TOKENS[:3])
    with jax.enable_x64(x64), strictly():
        automaton = make()
        automaton.start(indices)
        shapes = jax.eval_shape(jax.vmap(everything, (None, 0, 0)), automaton, indices, token_ids)
    assert [(each.shape, each.dtype) for each in shapes] == [
        ((3, 6, 9), np.int32),
        ((3, 6), bool),
        ((3, 6), np.int32),
    ]


def test_ids_beyond_the_tokenizer_are_left_to_free_rows():
    automaton = js.Automaton.compile([Regex(".*")], TEXT, eos_token_ids=[EOS], vocab_size=330)
    constrained, free = (
        unpack(mask, 330) for mask in np.asarray(automaton.bitmask(automaton.start([0, -1])))
    )
    assert free.all() and not constrained[SIZE:].any()
