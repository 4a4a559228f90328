"""The server's side of a chat, with a script in place of the model."""

from dataclasses import dataclass, replace

import numpy as np

from snell.llm import loading
from snell.llm.sampling import GREEDY
from snell.serve.batcher import Batcher
from snell.serve.openai import prompts, requests

HI = [{"role": "user", "content": "Hi"}]
END = 257  # of the tiny Llama


@dataclass
class Reply:
    words: str = ""
    calls: tuple = ()
    thought: str = ""
    reason: str = "stop"


class Scripted:
    """`special` and `added` are further tokens, and `asked` goes into every request."""

    def __init__(self, folder, template=None, special=(), added=(), **asked):
        self.name, self.source, self.asked = "scripted", loading.find(str(folder)), asked
        self.source.tokenizer.native.add_special_tokens(list(special))
        self.source.tokenizer.native.add_tokens(list(added))
        if template:
            self.source.tokenizer = replace(self.source.tokenizer, template=template)
        self.source.vocabulary = max(264, self.source.tokenizer.native.get_vocab_size())
        self.vocabulary = Batcher.vocabulary.func(self)

    def choice(self, **changes):
        body = {"messages": HI, "temperature": 0} | self.asked | changes
        return prompts.for_chat(self, requests.Chat.model_validate(body))[0]

    def tokens(self, **changes):
        return self.choice(**changes).answer.prompt_token_ids

    def prompt(self, **changes):
        native = self.source.tokenizer.native
        return native.decode(self.tokens(**changes), skip_special_tokens=False)

    def wishing(self, *texts, **changes):
        """The answer of a model that prefers each next token of these, or None if it may not."""
        choice, deltas = self.choice(**changes), []
        tokens = [x for text in texts for x in self.source.tokenizer.tokens(text, special=False)]
        for token in [*tokens, END]:
            logits = np.eye(1, self.source.vocabulary, token, np.float32)[0]
            if choice.sampler.needs_logits and choice.sampler.pick(logits, [], GREEDY) != token:
                return None
            deltas.append(choice.take(token))
            if choice.finish_reason:
                break
        calls = tuple((call.name, call.arguments) for x in deltas for call in x.calls)
        words, thought = "".join(x.text for x in deltas), "".join(x.thought for x in deltas)
        return Reply(words, calls, thought, choice.finish_reason)


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, **fields, "parameters": parameters}}


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def formatted(schema, **fields):
    wanted = {"name": "it", "schema": schema, **fields}
    return {"response_format": {"type": "json_schema", "json_schema": wanted}}
