"""Varied schemas whose documents are short, so that random logits finish them."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items, low=0, high=3):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -20, "maximum": 300}
FLAG = {"type": "boolean"}

SCHEMAS = {
    "boolean": FLAG,
    "null": {"type": "null"},
    "integer": SMALL,
    "open range": {"type": "integer", "exclusiveMinimum": 7, "exclusiveMaximum": 10},
    "multiple": {"type": "integer", "minimum": 1, "maximum": 999, "multipleOf": 7},
    "number": record(share={"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.25}),
    "length": {"type": "string", "minLength": 3, "maxLength": 5},
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "date": {"type": "string", "format": "date"},
    "uuid": {"type": "string", "format": "uuid"},
    "enum": {"enum": ["red", 'a "quote"', "一", "三", 3, None, [1], {"a": True}]},
    "const": {"const": {"text": "<eos>\n<|im_end|>", "list": [1.5, False]}},
    "types": {"type": ["boolean", "null"]},
    "record": record(name=WORD, age=SMALL, active=FLAG),
    "optional": {**record(a=FLAG, b=SMALL, c=WORD), "required": ["b"]},
    "keywords as names": record(**{"not": FLAG, "type": FLAG, "größe": SMALL, "a/b": FLAG}),
    "array": array(SMALL, 1),
    "tuple": {"type": "array", "prefixItems": [WORD, FLAG], "items": False, "minItems": 2},
    "nested": record(rows=array(record(cells=array(FLAG, 1, 2)), 1, 2)),
    "anyOf": {"anyOf": [SMALL, record(error=WORD)]},
    "oneOf": {"oneOf": [record(kind={"const": "a"}, x=FLAG), record(kind={"const": "b"}, y=SMALL)]},
    "allOf": {"allOf": [SMALL, {"minimum": 250}]},
    "reference": {"$defs": {"point": record(x=SMALL)}, **record(start={"$ref": "#/$defs/point"})},
    "recursive": record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "draft 7": {"$schema": "http://json-schema.org/draft-07/schema#", "title": "T", **record(ok=FLAG)},
}
