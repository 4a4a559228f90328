"""Has transformers read a model's tokenizer, as the model's authors did."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from snell import ModelError
from snell.models.tracing.loading import blamed
from snell.tasks.traced import Tokenizer


def read(folder: Path, config: Any, options: Mapping[str, Any] = {}) -> Any:
    with blamed("transformers can't read this model's tokenizer"):
        found = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True, **options
        )
    if len(found.get_vocab()) <= len(found.all_special_ids):  # transformers has made one up
        raise ModelError(f"{folder} has no tokenizer.json, and no other vocabulary")
    return found


def recorded(tokenizer: Any) -> Tokenizer:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(
            f"its {type(tokenizer).__name__} is written in Python, and snell runs only the "
            "tokenizers that a tokenizer.json can describe"
        )
    return Tokenizer(
        json=tokenizer.backend_tokenizer.to_str(),
        cuts_start=tokenizer.truncation_side == "left",
        splits_special=tokenizer.split_special_tokens,
        special_ids=frozenset(tokenizer.all_special_ids),
        template=tokenizer.chat_template,
        named={name: str(x) for name, x in tokenizer.special_tokens_map.items()},
    )
