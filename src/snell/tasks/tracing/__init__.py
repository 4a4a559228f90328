"""What needs PyTorch and transformers. Only a first start imports it."""
