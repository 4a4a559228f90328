"""Speculative decoding: something cheap guesses the next tokens, and one step tries them all."""
