"""Changes to a caller's JSON schema, before a grammar is made of it."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import unquote

from llguidance import LLMatcher

from snell import ArgumentError

Schema = dict[str, Any]
_T = TypeVar("_T")
MOST_SCHEMAS = 20_000  # within one. A part counts for each schema that combines it

# Keywords whose schemas are of the same value as their parent's, and those of values inside it.
_IN_PLACE = "allOf", "anyOf", "oneOf", "then", "else", "dependentSchemas"
_INSIDE = "properties", "patternProperties", "additionalProperties", "items", "prefixItems"
_DEFINITIONS = "$defs", "definitions"
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", *_DEFINITIONS}
_OTHER_KEYS = "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"
# llguidance enforces these only with some values, and with others fails even if it is lenient.
_FRAGILE = {"pattern": "string", "patternProperties": "object", "multipleOf": "number"}
_FRAGILE |= dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "number")


def closed(parameters: Mapping[str, Any]) -> Schema:
    """A tool's schema, in which an object has only the keys that it declares.

    An object stays open if it says anything about other keys, or is a nested one that lists none.
    """
    root = _copied(parameters)
    # llguidance takes no keyword beside a reference to a recursive schema.
    for typed in target(root, root) or [root]:
        typed.setdefault("type", "object")
    schemas = bounded(_within(root))
    wholes = [x for x in schemas if _is_combined(x)]
    pairs = bounded((whole, part) for whole in wholes for part in _parts(whole, root))
    parts = {id(x): [x] for x in schemas}
    for whole, part in pairs:
        parts[id(whole)].append(part)
    is_part = {id(part) for _, part in pairs}  # closed alone, it would forbid the others' keys
    if not _sources(root):
        root["properties"] = {}
    for schema in schemas:
        if id(schema) not in is_part:
            _close(schema, parts[id(schema)])
    return root


def _close(schema: Schema, parts: list[Schema]) -> None:
    listed = [x["properties"] for x in parts if isinstance(x.get("properties"), dict)]
    if not listed or any(x.get(key) is not None for x in parts for key in _OTHER_KEYS):
        return
    required = [x["required"] for x in parts if isinstance(x.get("required"), list)]
    names = (str(name) for group in (*listed, *required) for name in group)
    own = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    schema["properties"] = {name: own.get(name, True) for name in names}
    schema["additionalProperties"] = False


def _sources(schema: Schema) -> int:
    """How many places may declare its keys, all at once."""
    keywords = "properties", "$ref", "anyOf", "oneOf", "then", "else", "dependentSchemas"
    return sum(schema.get(x) is not None for x in keywords) + len(_under(schema, "allOf"))


def _is_combined(schema: Schema) -> bool:
    return _sources(schema) > 1


def _parts(whole: Schema, root: Schema) -> Iterator[Schema]:
    """The other schemas that hold for the same value."""
    seen, waiting = {id(whole)}, [whole]
    for schema in waiting:
        for part in (*target(schema, root), *_under(schema, *_IN_PLACE)):
            if id(part) not in seen:
                seen.add(id(part))
                waiting.append(part)
                yield part


def target(schema: Schema, root: Schema) -> list[Schema]:
    """What its `$ref` points to, if that is in the same document."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return []
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return []
    return [found] if isinstance(found, dict) else []


def loosened(schema: Mapping[str, Any]) -> Schema:
    """Without the keywords that llguidance can't enforce with the values that they have."""
    root = _copied(schema)
    for each in bounded(_within(root)):
        for keyword, value in list(each.items()):
            is_unset = value is None and keyword != "const"
            if is_unset or _is_note(keyword) or not _is_enforceable(keyword, value):
                del each[keyword]
        if any(x.get("type") == each.get("type") for x in target(each, root)):
            each.pop("type", None)  # it adds nothing, and the reference may be recursive
    return root


def links(schema: Mapping[str, Any]) -> int:
    """How many of its objects have a `$ref` in or under them. No chain of references is longer."""
    holders: set[int] = set()
    parents: dict[int, Any] = {}
    waiting: list[Any] = [_copied(schema)]  # in which no part is in two places
    for value in waiting:
        is_object = isinstance(value, Mapping)
        inner = [x for x in (value.values() if is_object else value) if isinstance(x, dict | list)]
        parents |= dict.fromkeys(map(id, inner), value)
        waiting += inner
        holder = value if is_object and "$ref" in value else None
        while holder is not None and id(holder) not in holders:
            holders.add(id(holder))
            holder = parents.get(id(holder))
    return sum(isinstance(x, Mapping) and id(x) in holders for x in waiting)


def standing_alone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with the whole beside it if it has references to follow."""
    if '"$ref"' not in json.dumps(part):
        return part
    moved = _copied({**part, "$defs": {"whole": root}})
    for each in bounded(_within(moved)):
        each.pop("$id", None)
        if isinstance(reference := each.get("$ref"), str) and reference.startswith("#"):
            each["$ref"] = f"#/$defs/whole{reference[1:]}"
    return moved


def _is_note(keyword: str) -> bool:
    """It constrains nothing, yet llguidance may fail on it, as beside a recursive reference."""
    return keyword in ("$schema", "discriminator", "deprecated") or keyword.startswith("x-")


def _is_enforceable(keyword: str, value: Any) -> bool:
    if keyword not in _FRAGILE:
        return True
    if keyword == "patternProperties" and isinstance(value, dict):
        value = {pattern: {} for pattern in value}
    alone = json.dumps({"type": _FRAGILE[keyword], keyword: value})
    return not LLMatcher.validate_grammar(f"start: %json {alone}")


def _copied(schema: Mapping[str, Any]) -> Schema:
    """This goes as deep as a body can, which `copy.deepcopy` doesn't."""
    return dict(json.loads(json.dumps(schema)))


def _within(root: Schema) -> Iterator[Schema]:
    waiting = [root]
    for schema in waiting:
        yield schema
        waiting += _under(schema, *_IN_PLACE, *_INSIDE, *_DEFINITIONS)


def _under(schema: Schema, *keywords: str) -> list[Schema]:
    found: list[Any] = []
    for keyword in keywords:
        value = schema.get(keyword)
        if keyword in _BY_NAME and isinstance(value, dict):
            value = list(value.values())
        found += value if isinstance(value, list) else [value]
    return [x for x in found if isinstance(x, dict)]


def bounded(items: Iterator[_T]) -> list[_T]:
    found = list(islice(items, MOST_SCHEMAS + 1))
    if len(found) > MOST_SCHEMAS:
        raise ArgumentError(f"a schema has over {MOST_SCHEMAS} parts")
    return found
