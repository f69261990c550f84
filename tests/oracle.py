"""The package's float64 reference, and what only the tests need beside it."""

import numpy as np

from jax_sampling.cli.check_device.reference import *  # noqa: F403
from jax_sampling.cli.check_device.reference import log_distribution


def distribution(params, edited):
    """The probabilities of a row with status OK, over both sides of its XTC coin."""
    without, with_xtc = (np.exp(log_distribution(params, edited, applies)) for applies in (False, True))
    return without + params.xtc_probability * (with_xtc - without)
