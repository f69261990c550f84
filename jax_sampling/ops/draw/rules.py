"""Rules: each row's temperature and truncations for one draw, and the weights that they give tokens."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Real

from jax_sampling.ops.draw.noise import Keys, Stream, coin
from jax_sampling.params.truncations import TRUNCATIONS, Truncation

GREEDY_BELOW = 1e-5


def resolve_parameters(
    parameters: Mapping[str, Real[Array, "*rows"]], vocab_size: int, keys: Keys | None
) -> tuple[Float[Array, "*rows"], dict[str, Float[Array, "*rows"]]]:
    """Returns the columns of `Rules.table`: the temperature, and each truncation's value by its name."""
    greedy, values = parameters["temperature"] < GREEDY_BELOW, {}
    for truncation in TRUNCATIONS:
        if (value := parameters.get(truncation.parameter.name)) is None:
            continue
        applies = ~greedy
        if truncation.chance is not None and keys is not None:
            applies &= coin(keys, Stream[truncation.name.upper()]) < parameters[truncation.chance.name]
        values[truncation.name] = jnp.where(applies, value.astype(jnp.float32), truncation.off)
    if (top_k := values.get("top_k")) is not None:
        values["top_k"] = jnp.where((top_k > 0) & (top_k < vocab_size), top_k, greedy)
    return jnp.where(greedy, 0, parameters["temperature"]).astype(jnp.float32), values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """A greedy row has `top_k` 1, temperature 1 and no other truncation, so it needs no code of its own."""

    table: Float[Array, "rows columns"]
    """The temperature, or 0 for greedy, and then a value for each truncation. They are one array, since each
    array that enters a branch or a loop takes a kernel to make."""

    truncations: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """No other is compiled."""

    @classmethod
    def of(
        cls, parameters: Mapping[str, Real[Array, " rows"]], vocab_size: int, keys: Keys | None
    ) -> "Rules":
        """From the temperature and the parameters of some truncations. Only a chance needs the `keys`."""
        temperature, values = resolve_parameters(parameters, vocab_size, keys)
        return cls(jnp.stack([temperature, *values.values()], -1), tuple(values))

    def value(self, truncation: str) -> Float[Array, " rows"]:
        return self._column(1 + self.truncations.index(truncation))

    def _column(self, index: int) -> Float[Array, " rows"]:
        return lax.index_in_dim(self.table, index, 1, keepdims=False)

    @property
    def greedy(self) -> Bool[Array, " rows"]:
        return self._column(0) == 0

    @property
    def temperature(self) -> Float[Array, " rows"]:
        given = self._column(0)
        return jnp.where(given == 0, 1, given)

    @property
    def top_k(self) -> Int[Array, " rows"]:
        return (self.value("top_k") if "top_k" in self.truncations else self.greedy).astype(jnp.int32)

    @property
    def top_p(self) -> Float[Array, " rows"]:
        return self.value("top_p") if "top_p" in self.truncations else jnp.ones_like(self._column(0))

    @property
    def min_p(self) -> Float[Array, " rows"]:
        return self.value("min_p") if "min_p" in self.truncations else jnp.zeros_like(self._column(0))

    @property
    def compiles_cutoff(self) -> bool:
        """Without top-k and top-p, only a greedy row has a cut-off."""
        return "top_k" in self.truncations or "top_p" in self.truncations

    @property
    def has_cutoff(self) -> Bool[Array, " rows"]:
        """Whether top-k or top-p is on."""
        return (self.top_k > 0) | (self.top_p < 1)

    def uses(self, truncations: Iterable[Truncation]) -> Bool[Array, " rows"]:
        """Whether any of these is on."""
        flags = [
            each.is_on(self.top_k if each.name == "top_k" else self.value(each.name))
            for each in truncations
            if each.name in (*self.truncations, "top_k")
        ]
        return reduce(jnp.logical_or, flags) if flags else jnp.zeros_like(self.greedy)

    def uses_only(self, names: Collection[str]) -> Bool[Array, " rows"]:
        """A shortcut names what it knows, so that any other truncation sends a row to the general route."""
        return ~self.uses(each for each in TRUNCATIONS if each.name not in names)


def sharpness(temperature: Float[Array, "..."]) -> Float[Array, "..."]:
    return 4 / temperature


def relative_to_top(
    logits: Float[Array, "..."], top: Float[Array, "..."], sharpness: Float[Array, "..."]
) -> Float[Array, "..."]:
    """(logits - top) / temperature. In quarters, neither the difference nor the factor can leave float32."""
    return (logits * 0.25 - top * 0.25) * sharpness


def log_weigher(
    top: Float[Array, "*#rows"], temperature: Float[Array, "*#rows"]
) -> Callable[[Float[Array, "..."]], Float[Array, "..."]]:
    """`log_weights` for use in a loop, where a GPU would launch the division in every turn."""
    factor = sharpness(temperature)[..., None]
    return lambda logits: relative_to_top(logits, top[..., None], factor)


def log_weights(
    logits: Float[Array, "*rows n"], top: Float[Array, "*#rows"], temperature: Float[Array, "*#rows"]
) -> Float[Array, "*rows n"]:
    """Log probabilities relative to the top token. Subtracting first keeps a tiny temperature in range."""
    return log_weigher(top, temperature)(logits)


def weights(
    logits: Float[Array, "*rows n"], top: Float[Array, "*#rows"], temperature: Float[Array, "*#rows"]
) -> Float[Array, "*rows n"]:
    return jnp.exp(log_weights(logits, top, temperature))


def reaches_min_p(relative: Float[Array, "*rows n"], min_p: Float[Array, "*#rows"]) -> Bool[Array, "*rows n"]:
    """From `log_weights`. It needs no other token, so shortcuts can apply it wherever they look."""
    return relative >= jnp.log(min_p)[..., None]
