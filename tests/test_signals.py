"""Ctrl-C reaches the caller as itself, even from places where Python or JAX would not let it."""

import gc
import signal

import jax
import pytest

from jax_sampling._util import signals

pytestmark = pytest.mark.oldest


class Static:
    def __hash__(self):
        return 0

    def __eq__(self, other):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_while_jax_compares_static_arguments_is_no_value_error():
    function = jax.jit(lambda _: 0, static_argnums=0)
    function(Static())
    with pytest.raises(KeyboardInterrupt), signals.held(), signals.let_through():
        function(Static())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_callback_of_the_garbage_collector_is_raised_once():
    def callback(*_):
        gc.callbacks.remove(callback)
        signal.raise_signal(signal.SIGINT)

    with signals.held():
        with pytest.raises(KeyboardInterrupt), signals.let_through():
            gc.callbacks.append(callback)
            gc.collect(0)
        with pytest.raises(ValueError, match="its own"), signals.let_through():
            raise ValueError("its own")
