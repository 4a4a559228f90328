"""Where a model comes from: a checkpoint, a GGUF file or an export."""
