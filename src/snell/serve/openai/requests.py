"""The bodies that OpenAI's routes take. Any other parameter is refused, unless it is null."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from snell.serve.bodies import Closed, Items
from snell.serve.replies import invalid

MOST_CHOICES = 128  # in one request: its prompts, times n
MOST_TEXTS = 2048  # to embed
MOST_MESSAGES = 8192
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Token = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Id = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Top = Annotated[int, Field(ge=0, le=20)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
Prompts = str | Items[str] | Items[_Token] | Items[Items[_Token]]


class _Echoed(Closed):
    """Clients send a message back with whatever else they have noted on it."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(Closed):
    include_usage: bool = False
    include_obfuscation: bool = False


class JsonSchema(Closed):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generating(Closed):
    model: str
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: _Stop | Annotated[Items[_Stop], Field(max_length=16)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[_Id, _Bias] = Field({}, fail_fast=True)
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These aren't OpenAI's.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    ignore_eos: bool = False
    # And these can't change an answer.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    service_tier: str = ""
    metadata: dict[str, Any] = Field({})
    store: bool = False


class Completion(Generating):
    prompt: Prompts
    max_tokens: _Count | None = 16
    logprobs: _Top | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


class TextPart(_Echoed):
    type: Literal["text"]
    text: str


class Called(_Echoed):
    name: str
    arguments: str


class ToolCall(_Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = Field([])
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(Closed):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Closed):
    type: Literal["function"]
    function: Function


class Chat(Generating):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Top | None = None
    tools: Items[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = Field([])


class Embedding(Closed):
    model: str
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    user: str = ""


def each(prompts: Prompts, param: str, most: int) -> list[str | list[int]]:
    """One text, several, or either as tokens."""
    is_one = isinstance(prompts, str) or (prompts and isinstance(prompts[0], int))
    found: list[Any] = [prompts] if is_one else list(prompts)
    if not 1 <= len(found) <= most:
        raise invalid(param, f"{param} must have from 1 to {most} texts, and has {len(found)}")
    return found
