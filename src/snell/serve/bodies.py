"""How a body is validated: strictly, and only up to its first fault, however large it is."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_FIELDS = 256
_T = TypeVar("_T")
Items = Annotated[list[_T], Field(fail_fast=True)]


class Closed(BaseModel):
    """A field that it doesn't know is refused. One that is null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if len(body) > MOST_FIELDS:
            raise ValueError(f"it has over {MOST_FIELDS} fields")
        return {name: x for name, x in body.items() if x is not None}


class Echoed(Closed):
    """Clients send a message back with whatever else they have noted on it."""

    model_config = ConfigDict(extra="ignore")
