"""The algorithms behind `sort`, `topk` and `median`. Each works along the last dim."""
