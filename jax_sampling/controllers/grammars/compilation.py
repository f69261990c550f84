"""Running llguidance's compiler: its limits, a thread to wait for, and its messages in one line."""

import math
import re
import threading
import time
from collections.abc import Callable

import llguidance

from jax_sampling._util.advice import adviser
from jax_sampling.controllers.grammars import releases
from jax_sampling.controllers.limits import GrammarLimits

_stack_size_lock = threading.Lock()
_SCHEMA_IN_LARK = re.compile(r"at \d+\(\d+\): failed to compile JSON schema: ")
_EFFORT_LIMITS = (
    "max_items_in_row",
    "initial_lexer_fuel",
    "step_lexer_fuel",
    "step_max_items",
    "max_lexer_states",
    "max_grammar_size",
)


def parser_limits(effort: int, max_lexer_states: float = math.inf) -> llguidance.LLParserLimits:
    defaults = llguidance.LLParserLimits()
    scaled = {name: getattr(defaults, name) * effort for name in _EFFORT_LIMITS}
    scaled["max_lexer_states"] = min(scaled["max_lexer_states"], max_lexer_states)
    return llguidance.LLParserLimits(**scaled, verbose_errors=False)


def one_line(message: str) -> str:
    lines = (line.strip() for line in re.split("<non-verbose/>|<backtrace>", message)[0].splitlines())
    # Left out: the quoted source, as "1 | start: ...", and the carets under it.
    reason = " ".join(line for line in lines if not re.match(r"\d* ?\||\^*$", line))
    if len(reason) > 400:
        reason = f"{reason[:200]} ... {reason[-200:]}"
    place = _SCHEMA_IN_LARK.match(reason)
    return place[0] + _explained(reason[place.end() :]) if place else _explained(reason)


def _explained(reason: str) -> str:
    if reason.startswith("recursion limit"):
        return "it nests deeper than llguidance reads (about 120 levels); move inner parts into $defs"
    if reason == "NoExtensionBias":
        return "the tokenizer cannot spell what must come next"
    if reason.startswith("panic: assertion failed: bt == 0"):
        return "llguidance cannot force the text of a rule's stop=; use suffix= in its place"
    if reason.startswith("oneOf constraints"):
        return "oneOf is supported only where no value can match two of its schemas; use anyOf"
    if "Failed to generate regex for integer range" in reason and not releases.has(releases.EMPTY_RANGES):
        return releases.too_old("an alternative that allows no integer", releases.EMPTY_RANGES)
    if any(word in reason.lower() for word in ("fuel", "too many", "too complex", "too big", "limit")):
        reason += "; " + adviser().raise_limit("GrammarLimits", "effort", "the limits")
    return reason


class Compilation[Result]:
    """llguidance's work on a source, on a daemon thread, since nothing can interrupt it.

    It recurses along a chain of references, and a stack that overflows ends the process. A chain is no
    longer than its source, so a stack in proportion suffices. Pages not reached cost nothing.
    """

    def __init__(self, work: Callable[[], Result], source: str) -> None:
        self._started, self._error = time.monotonic(), ""
        self._thread = threading.Thread(target=self._run, args=[work], name="grammar", daemon=True)
        with _stack_size_lock:
            usual_size = threading.stack_size((16 + len(source) // 1024) * 2**20)
            try:
                self._thread.start()
            finally:
                threading.stack_size(usual_size)

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._result = work()
        except BaseException as error:  # A panic in Rust is no Exception.
            self._error = str(error) or repr(error)

    def result(self, limits: GrammarLimits) -> Result:
        """The time counts from the start, so a grammar that has used it up is refused again at once."""
        remaining = self._started + limits.max_compile_seconds - time.monotonic()
        self._thread.join(min(remaining, threading.TIMEOUT_MAX))
        if self._thread.is_alive():
            advice = adviser().raise_limit("GrammarLimits", "max_compile_seconds", "that")
            raise ValueError(f"compiling it takes over {limits.max_compile_seconds:g} seconds; {advice}")
        if self._error:
            raise ValueError(self._error)
        return self._result


def validate(source: str, limits: GrammarLimits) -> None:
    """Refuses what is wrong with a grammar whatever the tokenizer. A warning means that a part is ignored."""
    check = llguidance.LLMatcher.validate_grammar_with_warnings
    _, messages = Compilation(lambda: check(source, limits=parser_limits(limits.effort)), source).result(
        limits
    )
    if messages and not messages[0].startswith("no tokenizer"):  # Tokens named in Lark wait for admission.
        raise ValueError(one_line(messages[0]))
