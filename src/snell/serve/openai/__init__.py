"""OpenAI's API: completions, chat, embeddings and the list of models."""
