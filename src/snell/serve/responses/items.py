"""The items that a conversation is made of, and the chat messages that they stand for."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter

from snell.serve.bodies import Echoed, Items
from snell.serve.openai import chats
from snell.serve.openai.chats import Json


class Text(Echoed):
    type: Literal["input_text", "output_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Image(Echoed):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


Content = str | Items[Annotated[Text | Image, Field(discriminator="type")]]


class Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class FunctionCall(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutput(Echoed):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Content


class Thought(Echoed):
    text: str


class Reasoning(Echoed):
    type: Literal["reasoning"]
    content: Items[Thought] = Field([])
    summary: Items[Thought] = Field([])
    encrypted_content: str = ""


class Reference(Echoed):
    """To an item in the output of a stored response."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if isinstance(item, dict) and item.get("type") is None:
        is_reference = "id" in item and "role" not in item
        return item | {"type": "item_reference" if is_reference else "message"}
    return item


Whole = Message | FunctionCall | FunctionOutput | Reasoning
Item = Annotated[Whole | Reference, Field(discriminator="type"), BeforeValidator(_typed)]
WHOLE_ITEMS = TypeAdapter(list[Annotated[Whole, Field(discriminator="type")]])
# A client that stores nothing keeps a thought only in this form. It hides nothing.
SEALED = "plain:"


def message_of(item: Whole) -> Json:
    match item:
        case Message(role=role, content=content):
            return {"role": "system" if role == "developer" else role, "content": _parts(content)}
        case FunctionCall(name=name, arguments=arguments, call_id=call_id):
            return {"role": "assistant", "tool_calls": [chats.call(name, arguments, call_id)]}
        case FunctionOutput(call_id=call_id, output=output):
            return {"role": "tool", "tool_call_id": call_id, "content": _parts(output)}
        case Reasoning():
            return {"role": "assistant", "reasoning_content": _thought(item)}


def _thought(item: Reasoning) -> str:
    if not item.content and item.encrypted_content.startswith(SEALED):
        return item.encrypted_content.removeprefix(SEALED)
    return "\n".join(x.text for x in item.content or item.summary)


def _parts(content: str | Sequence[Text | Image]) -> list[Json]:
    if isinstance(content, str):
        return [chats.text_part(content)]
    return [
        chats.text_part(x.text) if isinstance(x, Text) else chats.image_part(x.image_url, x.detail)
        for x in content
    ]
