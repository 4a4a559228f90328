"""The bodies that OpenAI's routes take, with what llama.cpp and vLLM add to them.

Any other parameter is refused, unless it is null or can't change an answer.
"""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from snell.serve.bodies import MOST_FIELDS, Closed, Echoed, Items
from snell.serve.openai.idle import is_idle
from snell.serve.replies import invalid

MOST_CHOICES = 128  # in one request: its prompts, times n
MOST_MESSAGES = 8192
MOST_TOOLS = 128
LONGEST_GRAMMAR = 1 << 18  # characters
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Token = Annotated[int, Field(ge=0)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
_Id = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Top = Annotated[int, Field(ge=0, le=20)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
_Limit = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is none
_Factor = Annotated[float, Field(ge=1e-6, le=1e6)]
Amount = Annotated[float, Field(ge=0, le=1e30)]
_Biased = Annotated[tuple[Token, _Bias | Literal[False]], Field(strict=False)]
_Texts = Annotated[Items[str], Field(min_length=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Grammar = Annotated[str, Field(max_length=LONGEST_GRAMMAR)]
_Json = dict[str, Any]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Stops = Annotated[Items[Stop], Field(max_length=16)]
Prompts = str | Items[str] | Items[Token] | Items[Items[Token]]


class StreamOptions(Closed):
    include_usage: bool = False
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Closed):
    name: str = ""
    description: str = ""
    schema_: _Json = Field(default={}, alias="schema")
    strict: bool = False


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: _Json | None = Field(default=None, alias="schema")  # llama.cpp's


class StructuredOutputs(Closed):
    """vLLM's."""

    json_: _Json | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: _Texts | None = None
    grammar: _Grammar | None = None
    json_object: bool = False


class Generating(Closed):
    model: str | None = None
    max_tokens: _Limit | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stop | Stops | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Amount | None = None
    top_p: Share | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[_Id, _Bias], Field(fail_fast=True)] | Items[_Biased] = Field({})
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Requests share pages of the KV cache only if these agree.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    cache_salt: str = ""
    # Both llama.cpp's and vLLM's
    top_k: _Limit | None = None
    min_p: Share | None = None
    ignore_eos: bool = False
    # llama.cpp's
    cache_prompt: bool = True
    n_predict: _Limit | None = None
    repeat_penalty: _Factor | None = None
    repeat_last_n: _Limit | None = None
    typical_p: Share | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: Amount | None = None
    mirostat_eta: Amount | None = None
    samplers: Annotated[Items[str], Field(max_length=16)] | None = None
    json_schema: _Json | None = None
    grammar: _Grammar | None = None
    # vLLM's
    repetition_penalty: _Factor | None = None
    min_tokens: Count | None = None
    stop_token_ids: Items[Token] = Field([])
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Texts | None = None
    guided_grammar: _Grammar | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, body: Any) -> Any:
        if not isinstance(body, dict) or len(body) > MOST_FIELDS:
            return body
        known = cls.model_fields
        return {name: x for name, x in body.items() if name in known or not is_idle(name, x)}


class Completion(Generating):
    prompt: Prompts
    logprobs: _Top | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""
    add_special_tokens: bool = True  # vLLM's


class TextPart(Echoed):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ImageUrl(Echoed):
    url: str  # or a data: URL that holds the image
    detail: str = "auto"


class ImagePart(Echoed):
    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class Called(Echoed):
    name: str
    arguments: str | _Json = ""


class ToolCall(Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as vLLM names it
    name: str | None = None
    tool_calls: Items[ToolCall] = Field([])
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(Closed):
    name: ToolName
    description: str | None = None
    parameters: _Json | None = None
    strict: bool | None = None


class Tool(Closed):
    type: Literal["function"] = "function"
    function: Function


class Allowed(Closed):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(max_length=MOST_TOOLS)


class AllowedTools(Closed):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Chat(Generating):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: _Limit | None = None
    logprobs: bool = False
    top_logprobs: _Top | None = None
    tools: Items[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = Field([])
    reasoning_effort: Effort | None = None
    # llama.cpp's and vLLM's
    chat_template_kwargs: _Json = Field({})
    documents: Items[_Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    include_reasoning: bool = True


def each(prompts: Prompts, param: str, most: int) -> list[str | list[int]]:
    """One text, several, or either as tokens."""
    is_one = isinstance(prompts, str) or (prompts and isinstance(prompts[0], int))
    found: list[Any] = [prompts] if is_one else list(prompts)
    if not 1 <= len(found) <= most:
        raise invalid(param, f"{param} must have from 1 to {most} texts, and has {len(found)}")
    return found
