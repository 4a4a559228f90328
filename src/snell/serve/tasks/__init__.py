"""The routes that embed, rerank and transcribe."""
