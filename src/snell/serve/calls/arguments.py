"""From a tool's schema to the grammar of its arguments, where these aren't one JSON object.

llguidance compiles a schema only to JSON. So the markup and any other notation are compiled here,
and each part that is JSON is left to it. Keys may come in any order, since some models sort them.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from snell import ArgumentError
from snell.llm.constraints import schemas
from snell.llm.constraints.rules import (
    ANYTHING,
    escaped,
    json_rule,
    literal,
    pattern,
    require_few_links,
)
from snell.llm.constraints.schemas import MOST_SCHEMAS, Schema
from snell.serve.calls import values
from snell.serve.calls.forms import Keyed, regex
from snell.serve.calls.notations import BARE_KEY, JSON, QUOTED, WORDS

TRACKED_KEYS = 64  # of one object: llguidance has a bit for each, to tell which have come
_COMMA, _COLON = "/, ?/", "/: ?/"
_OF_NUMBERS = "type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_OF_STRINGS = "pattern", "minLength", "maxLength"
_UNENFORCED = {"not", "if", "dependentRequired", "dependentSchemas", "patternProperties"}
_UNENFORCED |= {"propertyNames", "minProperties", "maxProperties", "uniqueItems", "contains"}
_Member = Callable[[str, Any], str]  # from the rule of a key and the schema of its value


def markup_rule(markup: str, name: str = "") -> str:
    return pattern(regex(markup, name)) if markup else ""


def _only(schema: Schema, keywords: tuple[str, ...]) -> Schema:
    return {x: schema[x] for x in keywords if x in schema}


def _count(schema: Schema, keyword: str) -> int | None:
    found = schema.get(keyword)
    return found if isinstance(found, int) and found >= 0 else None


class KeyedRules:
    """Its methods give an expression, and add the rules that this needs to `rules`."""

    def __init__(self, keyed: Keyed) -> None:
        self.keyed, self.notation = keyed, keyed.notation
        self.rules: list[str] = []
        self._names: dict[str, str] = {}  # of each rule, by its body
        self._values: dict[str, str] = {}  # the rule of each schema of the current tool
        self._root: Schema = {}
        self._is_strict = False

    def arguments(self, schema: Schema, strict: bool) -> str:
        require_few_links(schema)
        self._root, self._is_strict, self._values = schema, strict, {}
        leads = markup_rule(self.keyed.first), markup_rule(self.keyed.next)
        try:
            objects = [x for x in self._alternatives(self._root) if x["type"] == "object"]
            found = [self._members(x, leads, literal, self._argument) for x in objects]
        except RecursionError:
            raise ArgumentError("a tool's schema is nested too deeply") from None
        return self._either(found)

    def _alternatives(self, schema: Any) -> list[Schema]:
        return values.alternatives(schema, self._root)

    def _require_enforced(self, schema: Schema) -> None:
        if self._is_strict and (found := sorted(_UNENFORCED & schema.keys())):
            raise ArgumentError(f"{found[0]} can't be enforced in this model's form of a call")

    def _new_name(self, prefix: str = "part") -> str:
        """Its rule is added later, once those that it refers to have been."""
        if len(self._names) >= 4 * MOST_SCHEMAS:
            raise ArgumentError(f"the tools' schemas have over {MOST_SCHEMAS} parts")
        name = f"{prefix}_{len(self._names)}"
        self._names[name] = name
        return name

    def _named(self, body: str, prefix: str = "part", options: str = "") -> str:
        if body not in self._names:
            self._names[body] = name = self._new_name(prefix)
            self.rules.append(f"{name}{options}: {body}")
        return self._names[body]

    def _either(self, options: list[str]) -> str:
        if not options:
            raise ArgumentError("a tool's schema has a part that allows no value")
        return self._named(" | ".join(dict.fromkeys(x.strip() or '""' for x in options)))

    def _members(
        self,
        schema: Schema,
        leads: tuple[str, str],
        key_rule: Callable[[str], str],
        member: _Member,
    ) -> str:
        """Those of an object, in any order. `leads` go before the first, and before each other."""
        self._require_enforced(schema)
        required = list(dict.fromkeys(map(str, values.listed(schema, "required"))))
        if len(required) > TRACKED_KEYS:
            raise ArgumentError(f"an object in a tool's schema requires over {TRACKED_KEYS} keys")
        declared = list(dict.fromkeys([*required, *values.properties(schema)]))
        keys = [
            x for x in declared if x in required or self._alternatives(values.member(schema, x))
        ]
        members = [member(key_rule(x), values.member(schema, x)) for x in keys]
        if self._alternatives(others := schema.get("additionalProperties", True)):
            members.append(member(self._other_key(declared, key_rule), others))
        if not members:
            return ""
        rest, tracked = self._new_name(), min(len(keys), TRACKED_KEYS)
        firsts = [] if required else [""]
        laters = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for n, rule in enumerate(members):
            is_tracked = n < tracked
            firsts.append(f"{leads[0]} {rule} {rest}::{hex(is_tracked << n)}")
            following = f"set_bit({n}) %if bit_clear({n})" if is_tracked else "_"
            laters.append(f"{leads[1]} {rule} {rest}::{following}")
        self.rules.append(f"{rest}::_: " + "\n  | ".join(laters))
        return self._either(firsts)

    def _other_key(self, declared: list[str], key_rule: Callable[[str], str]) -> str:
        any_key = pattern(BARE_KEY if key_rule is literal else QUOTED)
        excluded = f" & ~({' | '.join(map(key_rule, declared))})" if declared else ""
        return self._named(any_key + excluded, "KEY")

    def _argument(self, key: str, schema: Any) -> str:
        """Its key, its marks and its value."""
        options, marks = self._alternatives(schema), self.keyed.marks
        if self.keyed.has_bare_strings and any(map(_is_any_string, options)):
            # Such a string covers any other value that has the same marks.
            others = [x for x in options if marks[x["type"]].before != marks["string"].before]
            options = [{"type": "string"}, *others]
        found = []
        for option in options:
            before, after = marks[option["type"]]
            if option["type"] == "string" and self.keyed.has_bare_strings:
                rest = self._bare_string(option, after)
            else:
                rest = f"{self._typed(option)} {markup_rule(after)}"
            found.append(f"{self._named(f'{key} {literal(before)}', 'KEY')} {rest}")
        return self._either(found)

    def _bare_string(self, schema: Schema, after: str, excluded: str = "") -> str:
        """With the mark `after` it. `excluded` is a regex for what else it can't contain."""
        mark = after.lstrip()
        if _is_any_string(schema):
            return self._named(pattern(ANYTHING + escaped(mark)), options="[lazy]")
        if "enum" in schema:
            return self._either([literal(x + after) for x in schema["enum"]])
        unwanted = "|".join(filter(None, [escaped(mark), excluded]))
        conditions = ["~" + pattern(f"{ANYTHING}(?:{unwanted}){ANYTHING}")]
        shortest, longest = _count(schema, "minLength") or 0, _count(schema, "maxLength")
        conditions.append(pattern(f"(?s:.{{{shortest},{'' if longest is None else longest}}})"))
        if "pattern" in schema:
            conditions.append(pattern(_searching(str(schema["pattern"]))))
        return self._named(f"({' & '.join(conditions)}) {literal(after)}", "TEXT")

    def _value(self, schema: Any) -> str:
        """Within an array or an object. A schema may refer to itself."""
        key = json.dumps(schema)
        if key not in self._values:
            self._values[key] = name = self._new_name()
            body = self._either([self._typed(x) for x in self._alternatives(schema)])
            self.rules.append(f"{name}: {body}")
        return self._values[key]

    def _typed(self, schema: Schema) -> str:
        kind = schema["type"]
        if kind in ("boolean", "null"):
            allowed = schema.get("enum", [True, False] if kind == "boolean" else [None])
            return self._either([literal(word) for word, x in WORDS.items() if x in allowed])
        if kind == "string":
            return self._string(schema)
        if "enum" in schema:
            return self._either([literal(self.notation.written(x)) for x in schema["enum"]])
        if kind in ("integer", "number"):
            return self._json(_only(schema, _OF_NUMBERS))
        if self.notation == JSON:
            return self._json(schemas.standing_alone(schema, self._root))
        if kind == "array":
            return self._array(schema)
        key_rule = self._quoted if self.notation.has_escapes else literal
        members = self._members(schema, ("", _COMMA), key_rule, self._member)
        return self._named(f'"{{" {members} "}}"')

    def _json(self, schema: Schema) -> str:
        return self._named(json_rule(schema, self._is_strict, may_be_compact=True))

    def _quoted(self, text: str) -> str:
        return f"({literal(self.notation.written(text))} | {literal(repr(text))})"

    def _string(self, schema: Schema) -> str:
        if not self.notation.has_escapes:
            quote = self.notation.quote
            return f"{literal(quote)} {self._bare_string(schema, quote)}"
        if "enum" in schema:
            return self._either([self._quoted(x) for x in schema["enum"]])
        if _is_any_string(schema):
            return self._named(pattern(QUOTED), "TEXT")
        as_json = self._json(_only(schema, ("type", *_OF_STRINGS)))
        unescaped = self._bare_string(schema, "'", excluded=escaped("\\"))
        return self._either([as_json, f'"\'" {unescaped}'])

    def _member(self, key: str, schema: Any) -> str:
        return f"{self._named(f'{key} {_COLON}', 'KEY')} {self._value(schema)}"

    def _array(self, schema: Schema) -> str:
        self._require_enforced(schema)
        fewest, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        leading, item = values.listed(schema, "prefixItems")[:most], schema.get("items", True)
        if not self._alternatives(item):
            most = len(leading)
        if most == 0:
            return '"[]"'
        leading = leading or [item]
        tail = ""
        if most is None or most > len(leading):
            bounds = max(fewest - len(leading), 0), "" if most is None else most - len(leading)
            tail = f"({_COMMA} {self._value(item)}){{{bounds[0]},{bounds[1]}}}"
        for n in reversed(range(len(leading))):
            items = f"{_COMMA if n else ''} {self._value(leading[n])} {tail}"
            tail = items if n < fewest else f"({items})?"
        return self._named(f'"[" {tail} "]"')


def _is_any_string(schema: Schema) -> bool:
    return schema["type"] == "string" and not schema.keys() & {"enum", *_OF_STRINGS}


def _searching(regex: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    branches, depth, start = [], 0, 0
    for found in re.finditer(r"\\.|\[(?:\\.|[^\]\\])*\]?|[()|]", regex):
        depth += (found[0] == "(") - (found[0] == ")")
        if found[0] == "|" and not depth:
            branches.append(regex[start : found.start()])
            start = found.end()
    return "|".join(map(_unanchored, [*branches, regex[start:]]))


def _unanchored(branch: str) -> str:
    is_ended = bool(re.search(r"(?<!\\)(?:\\\\)*\$\Z", branch))
    branch = branch[:-1] if is_ended else branch + ANYTHING
    return branch[1:] if branch.startswith("^") else ANYTHING + branch
