"""Text on its way in and out of a model: chat templates, control tokens and stop strings."""
