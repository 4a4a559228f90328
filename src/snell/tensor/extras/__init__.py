"""More of PyTorch's methods, each a few lines over those of `ops`."""
