"""Restates the look-aheads that schema libraries write, since llguidance has none."""

import re

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUNDS = {"(?=", "(?!", "(?<=", "(?<!"}
_CHARACTER = r"(?:\\[^\w\s]|[\w@/:,=#%-])"
_CONTROL_CHARACTER = re.compile(r"\\(?:x|u00)(?:[01][0-9a-f]|7f)", re.IGNORECASE)

# As Pydantic 2.12 writes a Decimal with `max_digits`, and perhaps `decimal_places`.
_PYDANTIC_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,WHOLE}|(?=[\d.]{1,LENGTH}0*$)\dBEFORE\.\dAFTER0*$)")
    .replace("WHOLE", r"(?P<whole>\d{1,3})")
    .replace("LENGTH", r"(?P<length>\d{1,3})")
    .replace("BEFORE", r"(?:\*|\{0,(?P=whole)\})")
    .replace("AFTER", r"(?:\*|\{0,(?P<places>\d{1,3})\})")
)
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_DURATION = [
    r"^P(?:\d+W|(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?:\d+H)?(?:\d+M)?(?:\d+(?:[.,]\d+)?S)?)?)$",
    "[^PT]$",
]


def without_look_around(pattern: str) -> list[str] | None:
    """Patterns that together allow no more than this one does, or None if none are known.

    >>> without_look_around("^(?=.*[0-9])[a-z0-9]+$")
    ['^(?:.*[0-9])', '^[a-z0-9]+$']
    """
    tokens = _TOKEN.findall(pattern)
    if _LOOK_AROUNDS.isdisjoint(tokens):
        return [pattern]
    if pattern == _ZOD_DURATION:
        return _DURATION
    if decimal := _PYDANTIC_DECIMAL.fullmatch(pattern):
        digits = int(decimal["length"]) - 1
        return [_decimal(int(decimal["whole"]), int(decimal["places"] or digits), digits)]
    items = _outermost(tokens)
    if items[0] != ["^"] or ["|"] in items:
        return None
    # A look-ahead at the very start is one more pattern that the whole string must match.
    count = next((i for i, item in enumerate(items[1:]) if item[0] not in ("(?=", "(?!")), len(items) - 1)
    aheads, rest = items[1 : count + 1], [token for item in items[count + 1 :] for token in item]
    if any(not _LOOK_AROUNDS.isdisjoint(part) for part in [rest, *(ahead[1:] for ahead in aheads)]):
        return None
    if rest[:1] in (["?"], ["*"], ["+"], ["{"]) or any(ahead[-1] != ")" for ahead in aheads):
        return None
    found = []
    for opener, *inner, _ in aheads:
        body = "".join(inner).removeprefix("^")
        if (restated := f"^(?:{body})" if opener == "(?=" else _opposite(body)) is None:
            return None
        found.append(restated)
    return [*found, "^" + "".join(rest)]


def names_control_character(pattern: str) -> bool:
    """Whether a pattern asks for one by its code, outside a class that offers others."""
    tokens = [token for token in _TOKEN.findall(pattern) if not token.startswith("[^")]
    return bool(_CONTROL_CHARACTER.search("".join(t for t in tokens if t[0] != "[" or "-" not in t)))


def _outermost(tokens: list[str]) -> list[list[str]]:
    """The tokens in order, with those of a group kept together."""
    items: list[list[str]] = []
    depth = 0
    for token in tokens:
        if depth <= 0:
            items.append([])
        items[-1].append(token)
        depth += token.startswith("(") - (token == ")")
    return items


def _opposite(body: str) -> str | None:
    """A pattern for strings that do not start with a match of `body`."""
    if only := re.fullmatch(r"\[(?!\^)((?:\\.|[^\]\\])+)\]\*\$", body):
        return f"[^{only[1]}]"
    if within := re.fullmatch(rf"\.\*({_CHARACTER})(\1)?", body):
        one, other = within[1], f"[^{within[1]}]"
        return f"^(?:{one}?{other})*{one}?$" if within[2] else f"^{other}*$"
    if re.fullmatch(f"{_CHARACTER}{{1,40}}", body):
        letters = re.findall(_CHARACTER, body)
        starts = ["".join(letters[:length]) for length in range(len(letters))]
        ways = (rf"{start}(?:[^{letter}][\s\S]*)?" for start, letter in zip(starts, letters, strict=True))
        return f"^(?:{'|'.join(ways)})$"
    return None


def _decimal(whole: int, places: int, digits: int) -> str:
    """Decimals with at most so many digits before the point, after it, and in all."""
    ways = []
    for before in range(min(whole, digits) + 1):
        after = min(places, digits - before)
        fraction = rf"(?:\.[0-9]{{1,{after}}})" if after else ""
        if before:
            ways.append(f"[1-9][0-9]{{{before - 1}}}{fraction}{'?' * bool(after)}")
        else:  # Pydantic counts a lone 0 as a digit before the point.
            ways.append(f"0{fraction}{'?' * bool(after and whole)}")
    return f"^[+-]?(?:{'|'.join(ways)})$"
