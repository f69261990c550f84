"""Controllers: user code that steers a sequence token by token, and the runner that puts it in a loop."""

from jax_sampling.controllers.chain import Chain
from jax_sampling.controllers.grammars.formats import AnyJson, Choice, JsonSchema, Lark, Regex
from jax_sampling.controllers.grammars.tags.call_format import ToolCall
from jax_sampling.controllers.grammars.tags.structural import StructuralTags, Tag
from jax_sampling.controllers.grammars.tags.tool_calls import ToolCalls
from jax_sampling.controllers.interface import Context, Controller, Fork, Release, Sample, Splice, Step, Stop
from jax_sampling.controllers.limits import ControllerLimits, GrammarLimits
from jax_sampling.controllers.runtime.plan import Edit, Plan, branch_seed
from jax_sampling.controllers.runtime.runner import ControllerRunner
from jax_sampling.controllers.thinking import ThinkingBudget

__all__ = [
    "AnyJson",
    "Chain",
    "Choice",
    "Context",
    "Controller",
    "ControllerLimits",
    "ControllerRunner",
    "Edit",
    "Fork",
    "GrammarLimits",
    "JsonSchema",
    "Lark",
    "Plan",
    "Regex",
    "Release",
    "Sample",
    "Splice",
    "Step",
    "Stop",
    "StructuralTags",
    "Tag",
    "ThinkingBudget",
    "ToolCall",
    "ToolCalls",
    "branch_seed",
]
