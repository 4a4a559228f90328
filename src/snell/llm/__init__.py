"""Language models: load one, and stream text from it."""

from snell.llm.chat import Chat
from snell.llm.generation import Generation
from snell.llm.loading import load
from snell.llm.model import LanguageModel

__all__ = ["Chat", "Generation", "LanguageModel", "load"]
