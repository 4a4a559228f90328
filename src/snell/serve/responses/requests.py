"""The body of /v1/responses, and the chat that it stands for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from snell.serve.bodies import Closed, Echoed, Items
from snell.serve.openai import chats, requests
from snell.serve.openai.chats import Json
from snell.serve.replies import invalid
from snell.serve.responses import items

_SAME_IN_A_CHAT = {"temperature", "top_p", "top_k", "min_p", "seed"}
_SAME_IN_A_CHAT |= {"user", "safety_identifier", "prompt_cache_key", "cache_salt"}


class Tool(Echoed):
    type: Literal["function"]
    name: requests.ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_the_clients(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and (kind := tool.get("type")) != "function":
            raise ValueError(f"only a tool of the type function is supported, and not {kind!r}")
        return tool

    def for_chat(self) -> Json:
        return chats.function_tool(**self.model_dump(exclude={"type"}))


class AllowedTools(Closed):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(max_length=requests.MOST_TOOLS)


class Format(requests.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    def for_chat(self) -> Json:
        schema = self.model_dump(exclude={"type"}, by_alias=True)
        return {"type": self.type, "json_schema": schema if self.type == "json_schema" else None}


class TextConfig(Closed):
    format: Format = Format(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint to OpenAI's own models


class ReasoningConfig(Echoed):
    effort: requests.Effort | None = None
    summary: str | None = None


class Counting(Closed):
    """All that makes the prompt."""

    model: str | None = None
    input: str | Annotated[Items[items.Item], Field(max_length=requests.MOST_MESSAGES)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[Tool] = Field([], max_length=requests.MOST_TOOLS)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[Tool | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: Json = Field({})  # llama.cpp's and vLLM's

    @property
    def input_items(self) -> Sequence[items.Whole | items.Reference]:
        if isinstance(self.input, str):
            return [items.Message(type="message", role="user", content=self.input)]
        return self.input

    def chat(self, conversation: Sequence[items.Whole]) -> requests.Chat:
        """The conversation has the input, after all that came before it."""
        if not conversation:
            raise invalid("input", "input is needed")
        said = list(map(items.message_of, conversation))
        if self.instructions:
            said.insert(0, {"role": "system", "content": [chats.text_part(self.instructions)]})
        return requests.Chat.model_validate(
            self._chat_fields() | {"messages": chats.in_turns(said)}
        )

    def _chat_fields(self) -> Json:
        same = self.model_dump(include={"model", "parallel_tool_calls", "chat_template_kwargs"})
        return same | {
            "continue_final_message": False,
            "tools": [x.for_chat() for x in self.tools],
            "tool_choice": self._tool_choice(),
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
        }

    def _tool_choice(self) -> Json | str:
        match self.tool_choice:
            case Tool() as tool:
                return tool.for_chat()
            case AllowedTools(mode=mode, tools=tools):
                allowed = {"mode": mode, "tools": [x.for_chat() for x in tools]}
                return {"type": "allowed_tools", "allowed_tools": allowed}
            case str() as mode:
                return mode


class Creating(Counting):
    max_output_tokens: requests.Count | None = None
    stream: bool = False
    store: bool = True
    include: Items[str] = Field([])
    metadata: dict[str, str] = Field({}, max_length=16)
    temperature: requests.Amount | None = None
    top_p: requests.Share | None = None
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # llama.cpp's and vLLM's. The chat's own body checks them.
    seed: int | None = None
    top_k: int | None = None
    min_p: float | None = None
    cache_salt: str = ""
    # These can't change an answer. The last counts only calls of tools that a server runs.
    client_metadata: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    service_tier: Any = None
    stream_options: Any = None
    max_tool_calls: int | None = None

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("only /v1/chat/completions gives logprobs")
        return include

    def _chat_fields(self) -> Json:
        same = self.model_dump(include=_SAME_IN_A_CHAT)
        return super()._chat_fields() | same | {"max_tokens": self.max_output_tokens}
