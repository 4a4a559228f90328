"""The settings of an answer, and what they do to the logits."""
