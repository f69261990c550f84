"""What penalizers see of a prompt. Here `init` pads to 512 tokens."""

import jax.numpy as jnp
import numpy as np

import jax_sampling as js
from jax_sampling import SamplingParams
from tests.compilations import compilations

SIZE = 6
ONES = np.ones((3, SIZE), np.float32)


class Echo(js.Penalizer):
    """Shows the prompt's first two places, its last place and its length as logits."""

    name = "echo"

    def init(self, value, prompt_ids, vocab):
        first, second = (prompt_ids.at[place].get(mode="fill", fill_value=-1) for place in (0, 1))
        return jnp.float32(jnp.stack([first, second, prompt_ids[-1], (prompt_ids >= 0).sum()]))

    def apply(self, value, state, logits, vocab):
        return logits.at[:4].set(state)


SAMPLER = js.Sampler(
    SIZE,
    penalizers=[js.penalizers.CountPenalties(), js.penalizers.RepeatPenalties(), Echo()],
    truncations=[],
    limits=js.Limits(max_history=1_000),
    backend="accelerator",
)
ECHO = SamplingParams(extra_args={"echo": 1})


def penalized(state):
    return np.asarray(SAMPLER.apply_penalties(state, ONES))


def test_restart_pads_as_init_does():
    started = SAMPLER.init([ECHO] * 3, [[3], [4, 5], [1, 2, 3]])
    restarted = SAMPLER.restart(started, [[-1, -1, 3], [4, -1, 5], [1, 2, 3]], started.seeds)
    for state in (started, restarted):
        assert penalized(state)[:, :4].tolist() == [[3, -1, -1, 1], [4, 5, -1, 2], [1, 2, -1, 3]]


def test_a_long_prompt_compiles_nothing_unless_it_is_read_in_order():
    params = [
        SamplingParams(temperature=0),
        SamplingParams(repetition_penalty=2, penalize_prompt=False),
        SamplingParams(repetition_penalty=2),
    ]
    SAMPLER.init(params)
    for length in (600, 1_100, 2_100):
        with compilations() as compiled:
            state = SAMPLER.init(params, [[0, *[2] * length, 5]] * 3)
        assert compiled == []
        assert penalized(state).tolist() == [[1] * SIZE, [1] * SIZE, [0.5, 1, 0.5, 1, 1, 0.5]]


def test_a_long_prompt_reaches_the_penalizers_that_read_it():
    state = SAMPLER.init(
        [ECHO, SamplingParams(no_repeat_ngram_size=2), SamplingParams()], [[4, 3, *[2] * 600, 4]] * 3
    )
    echoed, banned, _ = penalized(state)
    assert echoed[:4].tolist() == [4, 3, -1, 603] and banned.tolist() == [1, 1, 1, -np.inf, 1, 1]
