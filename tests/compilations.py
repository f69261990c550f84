"""Watches what JAX compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Everything that is lowered, whether or not the compilation cache then has it."""
    events = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
