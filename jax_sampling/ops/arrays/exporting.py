"""Names for the library's pytrees, so that `jax.export` can serialize a step that takes or returns them."""

import dataclasses
import json
from typing import Any

from jax import export


def exportable[T: type](cls: T) -> T:
    """For a `NamedTuple`, or a registered dataclass whose static fields are numbers or tuples of strings."""
    name = f"jax_sampling.{cls.__name__}"
    if dataclasses.is_dataclass(cls):
        export.register_pytree_node_serialization(
            cls, serialized_name=name, serialize_auxdata=_to_bytes, deserialize_auxdata=_from_bytes
        )
    else:
        export.register_namedtuple_serialization(cls, serialized_name=name)
    return cls


def _to_bytes(static_fields: tuple[Any, ...]) -> bytes:
    return json.dumps(static_fields).encode()


def _from_bytes(data: bytes) -> tuple[Any, ...]:
    return tuple(tuple(field) if isinstance(field, list) else field for field in json.loads(data))
