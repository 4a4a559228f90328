"""The body of /v1/messages, and the chat that it stands for."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from snell.llm.probes import SWITCHES
from snell.serve.bodies import Closed, Echoed, Items
from snell.serve.openai import chats, requests
from snell.serve.openai.chats import Json

# Claude Code starts its system prompt with this block. It changes, and would defeat the cache.
_BILLING = "x-anthropic-billing-header:"


class Text(Echoed):
    type: Literal["text"]
    text: str


class Encoded(Echoed):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^image/[a-z0-9.+-]+$")]
    data: str


class Linked(Echoed):
    type: Literal["url"]
    url: str


class Image(Echoed):
    type: Literal["image"]
    source: Encoded | Linked = Field(discriminator="type")


class PlainText(Echoed):
    type: Literal["text"]
    data: str


class Document(Echoed):
    type: Literal["document"]
    source: PlainText
    title: str = ""
    context: str = ""


class ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Text | Image | Document, Field(discriminator="type")]] = ""
    is_error: bool = False


class Thinking(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


Block = Annotated[
    Text | Image | Document | ToolUse | ToolResult | Thinking, Field(discriminator="type")
]


class Message(Echoed):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]


class Tool(Echoed):
    type: str = "custom"
    name: requests.ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_the_clients(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "custom"):
            raise ValueError(f"only a tool with an input_schema is supported, and not {kind!r}")
        return tool


class ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Echoed):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = "summarized"


class Format(Closed):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Echoed):
    effort: requests.Effort | None = None
    format: Format | None = None


class Metadata(Echoed):
    user_id: str = ""


class Counting(Closed):
    """All that makes the prompt."""

    model: str | None = None
    messages: Annotated[Items[Message], Field(min_length=1, max_length=requests.MOST_MESSAGES)]
    system: str | Items[Text] = ""
    tools: Items[Tool] = Field([], max_length=requests.MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # its earlier place
    metadata: Metadata = Metadata()
    # These can't change an answer. With the last, a client only lets a server trim its chat.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    service_tier: Any = None
    speed: Any = None
    context_management: Any = None

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def chat(self) -> requests.Chat:
        return requests.Chat.model_validate(self._chat_fields())

    def _chat_fields(self) -> Json:
        told = _parts(self.system if isinstance(self.system, str) else _instructions(self.system))
        system = [{"role": "system", "content": told}] if self.system and told else []
        said = (x for message in self.messages for x in _messages(message))
        variables: Json = dict.fromkeys(SWITCHES, self.thinks)
        if effort := self.output_config.effort:
            variables["reasoning_effort"] = effort
        fields = {
            "model": self.model,
            "messages": chats.in_turns([*system, *said]),
            "tools": list(map(_tool, self.tools)),
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": variables,
            "user": self.metadata.user_id,
        }
        if wanted := self.output_config.format or self.output_format:
            schema = {"schema": wanted.schema_, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields


class Creating(Counting):
    max_tokens: requests.Count
    stream: bool = False
    stop_sequences: requests.Stops | None = None
    temperature: requests.Amount | None = None
    top_p: requests.Share | None = None
    top_k: requests.Count | None = None

    def _chat_fields(self) -> Json:
        same = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        return super()._chat_fields() | same | {"stop": self.stop_sequences or None}


def _instructions(blocks: Sequence[Text]) -> list[Text]:
    return [x for x in blocks if not x.text.startswith(_BILLING)]


def _messages(message: Message) -> Iterator[Json]:
    """One for each block."""
    if isinstance(message.content, str) or not message.content:
        yield {"role": message.role, "content": _parts(message.content)}
        return
    for block in message.content:
        match block:
            case ToolResult():
                failed = [chats.text_part("The call failed.")] if block.is_error else []
                content = failed + _parts(block.content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            case ToolUse():
                call = chats.call(block.name, block.input, block.id)
                yield {"role": "assistant", "tool_calls": [call]}
            case Thinking():
                yield {"role": "assistant", "reasoning_content": block.thinking}
            case _:
                yield {"role": message.role, "content": _parts([block])}


def _parts(content: str | Sequence[object]) -> list[Json]:
    return [chats.text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(block: object) -> Json:
    match block:
        case Image(source=Linked(url=url)):
            return chats.image_part(url)
        case Image(source=Encoded(media_type=kind, data=data)):
            return chats.image_part(f"data:{kind};base64,{data}")
        case Document(title=title, context=context, source=source):
            return chats.text_part("\n".join(filter(None, [title, context, source.data])))
    assert isinstance(block, Text)
    return chats.text_part(block.text)


def _tool(tool: Tool) -> Json:
    fields = tool.model_dump(include={"description", "strict"})
    return chats.function_tool(tool.name, parameters=tool.input_schema, **fields)


def _tool_choice(choice: ToolChoice) -> Json | str:
    if choice.type == "tool":
        return chats.function_tool(choice.name)
    return "required" if choice.type == "any" else choice.type
