"""The real application on loopback, with a script in place of its model's logits."""

import socket
import threading
from collections import deque

import anthropic
import httpx2
import numpy as np
import openai
import uvicorn

from snell.llm.engine import Progress
from snell.llm.sampling import GREEDY
from snell.serve import app
from snell.serve.options import Options
from support import templates
from support.scripted import END
from support.server import eventually

TEMPLATE = templates.FORMS["nested tags"].replace(
    "{{ m.content or", "{{ '<think>' + m.reasoning + '</think>' if m.reasoning }}{{ m.content or"
)
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
ARGUMENTS = {"a": 12, "b": "34"}
CALL = (
    "<tool_call>\n<function=add>\n<parameter=a>\n12\n</parameter>\n"
    "<parameter=b>\n34\n</parameter>\n</function>\n</tool_call>"
)


class ScriptedServer:
    """Each answer prefers the tokens of the next text that it `will_say`, and may be overruled."""

    def __init__(self, folder, store, **options):
        fixed = {"names": ("m",), "device": "reference", "draft": "none", "cache_tokens": 1024}
        given = Options(
            (str(folder),), store=str(store), chat_template=TEMPLATE, **fixed, **options
        )
        application = app.application(given)
        model = application.state.models.language("m")
        model.engine.step, self.tokenizer = self._step, model.source.tokenizer
        self.prompts, self._texts, self._wishes = [], deque(), {}

        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = uvicorn.Server(uvicorn.Config(application, log_config=None))
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        key = (*given.api_key, "none")[0]
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx2.Client(base_url=self.url, headers=headers, trust_env=False)

    def __enter__(self):
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        for client in (self.openai, self.anthropic, self.http):
            client.close()
        self._server.should_exit = True
        self._thread.join()

    def will_say(self, *texts):
        """An exception in place of a text is the model's failure."""
        self._texts = deque(texts)

    def _step(self, texts):
        return Progress({text: self._next(text) for text in texts})

    def _next(self, text):
        if text not in self._wishes:
            self.prompts.append(self.tokenizer.native.decode(text.tokens))
            if isinstance(wish := self._texts.popleft(), Exception):
                return wish
            self._wishes[text] = iter(self.tokenizer.tokens(wish, special=False))
        logits = 99 * np.eye(1, 264, next(self._wishes[text], END), np.float32)[0]
        return text.sampler.pick(logits, text.tokens, GREEDY)
