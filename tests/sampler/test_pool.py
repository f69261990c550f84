"""A pool gives each request the tokens that it would get alone, whatever goes on around it."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from tests.compilations import compilations
from tests.sampler.sharding.meshes import sharding

WIDTH = 32
OPTIONS = {"penalizers": [js.penalizers.CountPenalties()], "truncations": ["top_k"]}
SAMPLER = js.Sampler(WIDTH, **OPTIONS)
ROW = np.random.default_rng(0).normal(0, 1, WIDTH).astype(np.float32)
LOGITS = np.tile(ROW, (4, 1))
MESHES = {"one device": None, "auto": "aa", "explicit": "ee"}


def params(seed):
    return js.SamplingParams(seed=seed, frequency_penalty=1.5, repetition_penalty=1.3, top_k=12)


def alone(seed, count):
    state, token_ids = SAMPLER.init([params(seed)], [[seed % WIDTH]]), []
    for _ in range(count):
        token_ids += SAMPLER.sample(state, ROW[None]).token_ids.tolist()
        state = SAMPLER.update(state, token_ids[-1:])
    return token_ids


def admit(pool, seed, output_ids=(), **where):
    return pool.admit(params(seed), [seed % WIDTH], output_ids, **where)


def make_pool(types=None, num_slots=6):
    layout = types and sharding(types, P("data", "model"), data=2, model=2)
    return js.SlotPool(js.Sampler(WIDTH, logits_sharding=layout, **OPTIONS), num_slots)


@pytest.mark.slow
@pytest.mark.parametrize("types", MESHES.values(), ids=MESHES)
def test_requests_come_go_sit_out_and_resume_with_nothing_compiled(types):
    pool, rng = make_pool(types), np.random.default_rng(1)
    committed = jax.device_put(LOGITS, pool.sampler.logits_sharding or jax.devices()[0])
    forms = [LOGITS, committed, committed if types else jnp.asarray(LOGITS)]
    outputs = {seed: [] for seed in range(9)}
    pool.warmup([2, 4])
    with compilations() as compiled:
        for step in range(40):
            for seed in rng.permutation(9).tolist():
                if seed in pool and rng.random() < 0.2:
                    pool.release(seed)
                elif seed not in pool and pool.num_free:
                    admit(pool, seed, outputs[seed], request_id=seed)
            batch = [seed for seed in outputs if seed in pool] + [None] * 3
            batch = [batch[index] for index in rng.permutation(len(batch))[: 2 if step % 5 == 0 else 4]]
            logits = forms[step % 3] if len(batch) == 4 else LOGITS[:2]
            for seed, token_id in zip(batch, pool.step(logits, batch).token_ids.tolist(), strict=True):
                assert (seed is None) == (token_id == -1)
                if seed is not None:
                    outputs[seed].append(token_id)
    assert compiled == []
    assert min(map(len, outputs.values())) >= 4
    assert outputs == {seed: alone(seed, len(token_ids)) for seed, token_ids in outputs.items()}


def test_a_stack_that_numbers_its_own_slots_just_overwrites_them():
    pool = make_pool()
    admit(pool, 1, slot=5)
    assert pool.step(LOGITS, slots=[-1, 5, -1, -1]).token_ids.tolist() == [-1, *alone(1, 1), -1, -1]
    admit(pool, 2, slot=5)
    assert [pool.step(LOGITS, slots=[5, -1, -1, -1]).token_ids[0] for _ in range(3)] == alone(2, 3)
    pool.release(slot=5)
    with pytest.raises(ValueError, match="slot 5 is free"):
        pool.step(LOGITS, slots=[5, -1, -1, -1])
    assert pool.step(LOGITS, slots=jnp.array([5, -1, -1, -1])).status.tolist() == [js.Status.EMPTY] * 4


def test_a_slot_lies_on_the_devices_of_its_shard():
    pool = make_pool("aa", num_slots=4)
    slots = [admit(pool, seed, shard=shard) for seed, shard in [(1, 1), (2, 1), (3, None)]]
    assert slots == [2, 3, 0]
    with pytest.raises(RuntimeError, match="all 2 slots of shard 1 are taken"):
        admit(pool, 4, shard=1)
    second_rank = set(pool.sampler.logits_sharding.mesh.devices[1])
    held = {
        part.device in second_rank: part.data[:, 1].tolist()
        for part in pool.snapshot().seeds.addressable_shards
    }
    assert held == {True: [1, 2], False: [3, 0]}


def test_drafts_are_verified_and_appended():
    pool, expected = make_pool(), alone(3, 5)
    logits, drafts = np.tile(ROW, (1, 4, 1)), np.array([[*expected[:2], (expected[2] + 1) % WIDTH]], np.int32)
    pool.warmup([1], variants=lambda rows: [{"max_logprobs": 2}, {"draft_ids": np.full((rows, 3), -1)}])
    admit(pool, 3, request_id="a")
    with compilations() as compiled:
        assert pool.step(logits, ["a"], draft_ids=drafts).token_ids.tolist() == [[*expected[:3], -1]]
        output = pool.step(ROW[None], ["a"], max_logprobs=2, draft_ids=None)
    assert compiled == []
    assert output.token_ids.tolist() == expected[3:4]
    assert output.top_token_ids.tolist() == [np.argsort(-ROW)[:2].tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("types", MESHES.values(), ids=MESHES)
def test_a_device_loop_and_host_steps_take_turns(types):
    pool = make_pool(types)

    @jax.jit(donate_argnums=0)
    def three_steps(state, slots):
        def step(state, _):
            state, output = pool.advance(state, LOGITS, slots)
            return state, output.token_ids

        return jax.lax.scan(step, state, length=3)

    admit(pool, 7, request_id="a")
    batch = [None, None, "a", None]
    token_ids = np.asarray(pool.run(three_steps, pool.slots_of(batch)))[:, 2].tolist()
    before = pool.snapshot()
    token_ids.append(pool.step(LOGITS, batch).token_ids.tolist()[2])
    with compilations() as compiled:
        token_ids += np.asarray(pool.run(three_steps, pool.slots_of(batch)))[:, 2].tolist()
    assert compiled == []
    assert token_ids == alone(7, 7)
    assert before.output_lengths.tolist() == [3, 0, 0, 0, 0, 0]


def test_threads_share_a_pool():
    pool = make_pool()

    def serve(seed):
        admit(pool, seed, request_id=seed)
        token_ids = [pool.step(LOGITS, [seed, None, None, None]).token_ids.tolist()[0] for _ in range(6)]
        pool.release(seed)
        return token_ids

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(serve, range(16))) == [alone(seed, 6) for seed in range(16)]
    assert repr(pool) == "<SlotPool: 6 of 6 slots free>"


def test_its_own_transfers_pass_a_guard():
    pool, logits = make_pool(), jnp.asarray(LOGITS)
    with jax.transfer_guard("disallow"):
        pool.warmup([4])
        admit(pool, 1, request_id="gone")
        pool.release("gone")
        admit(pool, 2, request_id="a")
        output = pool.step(logits, ["a", None, None, None])
    assert output.token_ids.tolist()[:1] == alone(2, 1)


REFUSALS = {
    "has slot 0 already": lambda pool: admit(pool, 1, request_id="a"),
    "belongs to request 'a'": lambda pool: admit(pool, 1, slot=0),
    r"slot must be an integer in \[0, 1\]": lambda pool: admit(pool, 1, slot=2),
    r"shard must be an integer in \[0, 0\]": lambda pool: admit(pool, 1, shard=1),
    "slot or shard, not both": lambda pool: admit(pool, 1, slot=1, shard=0),
    "each id in output_ids": lambda pool: admit(pool, 1, [WIDTH]),
    "needs 'top_p'": lambda pool: pool.admit(js.SamplingParams(top_p=0.5)),
    "'b' has no slot": lambda pool: pool.release("b"),
    "slot 1 is free": lambda pool: pool.release(slot=1),
    "either request_id or slot": lambda pool: pool.release(),
    "names 'a' twice": lambda pool: pool.step(LOGITS, ["a", None, "a", None]),
    "must not name a row twice": lambda pool: pool.step(LOGITS, slots=[0, 0, -1, -1]),
    "either request_ids or slots": lambda pool: pool.step(LOGITS),
    "logits has 4 rows, but a request or slot is given for 1": lambda pool: pool.step(LOGITS, ["a"]),
    "logits must have shape": lambda pool: pool.step(LOGITS[:1, 1:], ["a"]),
    "lent to run's function": lambda pool: pool.run(lambda state: (state, pool.snapshot())),
    "variants must be a function": lambda pool: pool.warmup([1], variants=[{}]),
    "must be a list of dicts": lambda pool: pool.warmup([1], variants=lambda rows: {}),
    "logits lie on": lambda pool: pool.step(jax.device_put(ROW[None], jax.devices()[1]), ["a"]),
    "step cannot be traced": lambda pool: jax.jit(lambda logits: pool.step(logits, ["a"]))(ROW[None]),
    "a pool cannot be traced": lambda pool: jax.jit(lambda: pool.run(pool.advance, ROW[None], [0]))(),
    "function must return": lambda pool: pool.run(lambda state: state),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_loses_nothing(message):
    pool = make_pool(num_slots=2)
    admit(pool, 5, request_id="a")
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        REFUSALS[message](pool)
    assert pool.num_free == 1
    assert [pool.step(ROW[None], ["a"]).token_ids[0] for _ in range(2)] == alone(5, 2)


def test_a_pool_whose_state_was_used_up_says_so():
    pool = make_pool()
    with pytest.raises(TypeError, match="function must return"):
        pool.run(lambda state: pool.advance(state, LOGITS, [-1] * 4)[1])
    with pytest.raises(RuntimeError, match="state is lost"):
        pool.step(LOGITS, [None] * 4)


def test_a_full_pool_says_so():
    pool = make_pool(num_slots=1)
    admit(pool, 1)
    with pytest.raises(RuntimeError, match="all 1 slots are taken"):
        admit(pool, 2)
