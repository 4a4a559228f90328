"""PyTorch's operations, written in the primitives. Each file adds methods to `Tensor`."""
