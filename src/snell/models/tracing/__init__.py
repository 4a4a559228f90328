"""Traces transformers' own classes. Only this package imports PyTorch and transformers."""
