"""Makes a tiny checkpoint into a reasoning model, which thinks "Hm" and then answers "Yes"."""

import itertools

import tokenizers

from support import tiny_llama

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] "
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}\n"
    "{% endfor %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}"
)


def teach(folder, special=False):
    """Its tags are `special` tokens, or only added ones. Biases lead it from token to token."""
    native = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    (native.add_special_tokens if special else native.add_tokens)(["<think>", "</think>"])
    native.save(path)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    script = native.encode("]<think>\nHm</think> Yes</s>", add_special_tokens=False).ids
    biases = [[list(pair), 99.0] for pair in itertools.pairwise(script)]
    tiny_llama.edit(folder / "generation_config.json", sequence_bias=biases)
    return folder
