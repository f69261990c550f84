"""Holds a string to its `format`, with a pattern where llguidance has none or one that is too loose."""

from jax_sampling.controllers.grammars.schema.parts import Schema, is_number, require

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"
_HEX = "[0-9a-fA-F]"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_IN_SEGMENT = f"(?:[a-zA-Z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_IN_QUERY = f"(?:{_IN_SEGMENT}|[:/?])"
_PATH = f"(?:/(?:{_IN_SEGMENT}|:)*)*"
_ORIGIN = "(?:[a-zA-Z][a-zA-Z0-9+.-]*:)?//[a-zA-Z0-9._~-]*(?::[0-9]+)?"
_ROOTLESS = f"(?:[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_IN_SEGMENT}|:)*)?{_IN_SEGMENT}+"
_URI_REFERENCE = (
    rf"(?:(?:{_ORIGIN}|{_ROOTLESS}|/(?:{_IN_SEGMENT}|:)+){_PATH}|/)?(?:\?{_IN_QUERY}*)?(?:#{_IN_QUERY}*)?"
)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
}
_BUILT_IN = {
    **{name: name for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")},
    "idn-email": "email",
    "iri": "uri",
}
_LONGEST_HOSTNAME = 253
_NIL_UUID = "00000000-0000-0000-0000-000000000000"
_ZOD_UUIDS = [
    *(f"^({_uuid(version, '[89abAB]')})$" for version in "467"),
    f"^({_uuid('[1-8]', '[89abAB]')}|{_NIL_UUID}|{_NIL_UUID.replace('0', 'f')})$",
]


def is_known(name: str) -> bool:
    return name in _PATTERNS or name in _BUILT_IN


def enforce(schema: Schema, name: str) -> None:
    if name == "uuid" and schema.get("pattern") in _ZOD_UUIDS:
        return  # The pattern says it all, and a record's keys can be held to only one.
    if name in _PATTERNS:
        require(schema, "pattern", f"^(?:{_PATTERNS[name]})$")
        return
    schema["format"] = _BUILT_IN[name]
    if name == "hostname" and is_number(longest := schema.get("maxLength", _LONGEST_HOSTNAME)):
        schema["maxLength"] = min(longest, _LONGEST_HOSTNAME)
