"""`continue_final_message`: a chat that ends inside its last message, for the model to go on with."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_sampling_models.chat.messages import REASONING_FIELDS, Message, Parts
from jax_sampling_models.chat.template import Template

_END = "4815926370end0736295184"


def render_open(
    template: Template, messages: Sequence[Message], variables: Mapping[str, Any], field: str
) -> str | None:
    """The chat up to the end of the last message's `field`, or None if the template does not write that."""
    *earlier, last = messages
    value, ending = last.get(field), _END + " "  # The space shows whether the template trims the text.
    if isinstance(value, Parts) and value:
        value = Parts([*value[:-1], value[-1] | {"text": value[-1]["text"] + ending}])
    elif isinstance(value, str):
        value += ending
    else:
        return None
    last = last | dict.fromkeys(REASONING_FIELDS if field in REASONING_FIELDS else [field], value)
    text = template.render({**variables, "messages": [*earlier, last], "add_generation_prompt": False})
    before, found, after = text.rpartition(_END)
    if not found:
        return None
    return before if after.startswith(" ") else before.rstrip()
