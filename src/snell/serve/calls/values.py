"""Which values a schema allows, taken apart by their type."""

from collections.abc import Iterator
from typing import Any

from snell import ArgumentError
from snell.llm.constraints.schemas import Schema, bounded, target
from snell.serve.calls.notations import kind_of

KINDS = "string", "integer", "number", "boolean", "null", "array", "object"
DEEPEST = 64  # references and combinations that apply to one value
_COMBINING = "$ref", "allOf", "anyOf", "oneOf"
_BOUNDS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value fits one. Each has one `type`, and combines no others."""
    return [x for plain in bounded(_plain(schema, root, 0)) for x in _by_type(plain)]


def member(schema: Schema, key: str) -> Any:
    """The schema of an object's value."""
    return properties(schema).get(key, schema.get("additionalProperties", True))


def properties(schema: Schema) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def listed(schema: Schema, keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def _plain(schema: Any, root: Schema, depth: int) -> Iterator[Schema]:
    if depth > DEEPEST:
        raise ArgumentError(f"a schema refers to itself, or combines over {DEEPEST} deep")
    if not isinstance(schema, dict):
        yield from [] if schema is False else [{}]
        return
    found = [{key: x for key, x in schema.items() if key not in _COMBINING}]
    if "const" in schema:
        found[0]["enum"] = [found[0].pop("const")]
    if "$ref" in schema and not target(schema, root):
        raise ArgumentError(f"a schema has no part {schema['$ref']!r:.80}")
    groups = [[x] for x in (*target(schema, root), *listed(schema, "allOf"))]
    groups += filter(None, (listed(schema, x) for x in ("anyOf", "oneOf")))
    for group in groups:
        options = bounded(x for option in group for x in _plain(option, root, depth + 1))
        found = bounded(_both(ours, theirs) for ours in found for theirs in options)
    yield from found


def _both(ours: Schema, theirs: Schema) -> Schema:
    both = theirs | ours
    for keyword in ours.keys() & theirs.keys():
        mine, other = ours[keyword], theirs[keyword]
        match keyword, mine, other:
            case "properties", dict(), dict():
                twice = {x: {"allOf": [mine[x], other[x]]} for x in mine if x in other}
                both[keyword] = mine | other | twice
            case "required", list(), list():
                both[keyword] = mine + other
            case "enum", list(), list():
                both[keyword] = [x for x in mine if x in other]
            case "type", _, _:
                both[keyword] = [x for x in _types(ours) if x in _types(theirs)]
            case "items" | "additionalProperties", _, _ if mine != other:
                both[keyword] = False not in (mine, other) and {"allOf": [mine, other]}
            case _, int() | float(), int() | float() if keyword in _BOUNDS:
                both[keyword] = _BOUNDS[keyword](mine, other)
    return both


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", list(KINDS))
    named = given if isinstance(given, list) else [given]
    for name in (x for x in named if x not in KINDS):
        raise ArgumentError(f"a schema has the unknown type {name!r:.80}")
    return [x for x in KINDS if x in named or (x == "integer" and "number" in named)]


def _by_type(schema: Schema) -> Iterator[Schema]:
    kinds = _types(schema)
    for kind in kinds:
        if "enum" not in schema:
            is_covered = kind == "integer" and "number" in kinds
            yield from [] if is_covered else [schema | {"type": kind}]
        elif values := [x for x in listed(schema, "enum") if kind_of(x) == kind]:
            yield {"type": kind, "enum": values}
