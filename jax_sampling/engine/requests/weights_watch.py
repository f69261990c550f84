"""Follows a model's weights, since cached tokens hold only for the weights that computed them."""

from collections.abc import Hashable

from jax_sampling._util import checks
from jax_sampling.engine.arguments import weights_version
from jax_sampling.engine.protocols import Model


class WeightsWatch:
    """Notices new weights, and says which requests are sure to meet the same ones.

    A model with no `weights_version` might be changed in place between any two steps. Unless its user vouches
    for it with `share_prefixes=True`, only requests that arrive between the same two steps share.
    """

    def __init__(self, model: Model, share_prefixes: bool | None) -> None:
        self._share = None if share_prefixes is None else checks.boolean("share_prefixes", share_prefixes)
        self._version: Hashable = weights_version(model)
        self._group = 0

    @property
    def sharing_group(self) -> int | None:
        """That of a request that arrives now."""
        return None if self._share is False else self._group

    def has_changed(self, model: Model) -> bool:
        """Whether the weights are other than at the last call. Call it before each step."""
        old, self._version = self._version, weights_version(model)
        if self._version is None and not self._share:
            self._group += 1
        return self._version != old
