"""Small chat templates, each with the markup of one family of models."""

LIST = "{% for t in tools or [] %}TOOL {{ t.function | tojson }}\n{% endfor %}"


def chat(calls, listing=LIST, before=""):
    """`calls` writes those of the message `m`."""
    return (
        before + listing + "{% for m in messages %}<|{{ m.role }}|>{{ m.content or '' }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def each(call, between=""):
    """`call` writes the call `c` of the function `f`."""
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% if not loop.last %}"
        "{{ '" + between + "' }}{% endif %}{% endfor %}"
    )


def members(member, between=""):
    return (
        "{% for k, v in f.arguments.items() %}" + member + "{% if not loop.last %}"
        "{{ '" + between + "' }}{% endif %}{% endfor %}"
    )


ARGUMENTS, BARE = "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
NINE = "{{ raise_exception('nine characters') if c.id | length != 9 }}"
_TOKEN_QUOTED = (
    "{% macro value(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    LIST + "{% for m in messages %}{% if m.thinking %}"
    "{{ raise_exception('not both') if m.content and m.tool_calls }}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + ARGUMENTS + "<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|return|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CHANNEL = chat(
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    + each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
    before=_TOKEN_QUOTED,
)
FORMS = {
    "JSON in tags": chat(each("<tool_call>\n{{ f | tojson }}\n</tool_call>", r"\n")),
    "nested tags": chat(
        each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + members(
                "<parameter={{ k }}>\n{{ v | tojson if v is mapping or v is sequence "
                "and v is not string else v }}\n</parameter>\n"
            )
            + "</function>\n</tool_call>",
            r"\n",
        )
    ),
    "key and value tags": chat(
        each(
            "<tool_call>{{ f.name }}"
            + members("<arg_key>{{ k }}</arg_key><arg_value>" + BARE + "</arg_value>")
            + "</tool_call>"
        )
    ),
    "typed tags": chat(
        "<|calls>\n"
        + each(
            '<invoke name="{{ f.name }}">\n'
            + members(
                '<param name="{{ k }}" string="{{ v is string | tojson }}">' + BARE + "</param>\n"
            )
            + "</invoke>\n"
        )
        + "</|calls>"
    ),
    "fenced text": chat(
        "{% if m.content is none %}<|calls_begin|>"
        + each(
            "<|call_begin|>function<|sep|>{{ f.name + '\\n```json\\n' + f.arguments }}"
            "\n```<|call_end|>",
            r"\n",
        )
        + "{{ '<|calls_end|>' if m.tool_calls[1] }}{% endif %}",
        listing="",
    ),
    "a name in the id": chat(
        "{% set ids = [] %}<|section_begin|>"
        + each(
            "{% set _ = ids.append(c.id) %}<|call_begin|>{{ ids.pop() }}<|arguments|>"
            + ARGUMENTS
            + "<|call_end|>"
        )
        + "<|section_end|>"
    ),
    "a token for quotes": CHANNEL,
    "Python": chat(
        "<|tool_call_start|>["
        + each("{{ f.name }}(" + members("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", ")
        + "]<|tool_call_end|>"
    ),
    "a list with ids": chat(
        "[TOOL_CALLS][" + each(NINE + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", ") + "]"
    ),
    "a name and its arguments": chat(
        each(NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS)
    ),
    "bare JSON": chat(
        "{{ raise_exception('one call at a time') if m.tool_calls[1] }}"
        + each('{"name": "{{ f.name }}", "parameters": ' + ARGUMENTS + "}")
    ),
    "harmony": HARMONY,
}
