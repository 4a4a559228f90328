"""Language models: load one, and stream text from it."""

from snell.llm.loading import load
from snell.llm.model import Generation, LanguageModel

__all__ = ["Generation", "LanguageModel", "load"]
