"""A checkpoint's chat templates by name, and the choice among them."""

from collections.abc import Mapping
from typing import Any

from jax_sampling_models.chat.notices import warn
from jax_sampling_models.chat.template import Template, compile_template
from jax_sampling_models.files import TEMPLATE_FOLDER, Checkpoint


class TemplateSources:
    """They compile on first use, so a broken one spoils only the chats that choose it."""

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        stored = settings.get("chat_template")
        if checkpoint.has("chat_template.jinja"):
            stored = checkpoint.read_text("chat_template.jinja")
        if stored is None or isinstance(stored, str):
            stored = [{"name": "default", "template": stored}]
        try:
            self._sources = {entry["name"]: entry["template"] for entry in stored if entry["template"]}
        except (KeyError, TypeError):
            raise ValueError(
                "tokenizer_config.json: chat_template must be text, or a list of {name, template} objects"
            ) from None
        for path in sorted((checkpoint.folder / TEMPLATE_FOLDER).glob("[!.]*.jinja")):
            self._sources[path.stem] = checkpoint.read_text(f"{TEMPLATE_FOLDER}/{path.name}")

    def choose(self, given: Any, *, has_tools: bool) -> Template:
        """`given` is the caller's `chat_template`: a name, a template's source, or None."""
        if isinstance(given, str) and (given in self._sources or "{{" in given or "{%" in given):
            return compile_template(self._sources.get(given, given))
        names = list(self._sources)
        if given is not None:
            warn(f"chat_template={given!r:.80} is not used: it is neither Jinja source nor one of {names}")
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name in self._sources:
            return compile_template(self._sources[name])
        if names:
            raise ValueError(f"the model has no default chat template; give one of {names} as chat_template")
        raise ValueError("the model has no chat template; give it a plain prompt instead")
