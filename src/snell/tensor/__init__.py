"""`Tensor` and `Graph`: PyTorch's operations, written in the primitives.

Each module adds one family of methods to the class of the one before: `base`, `views`,
`arithmetic`, `functions`, `reductions`, `indexing`, and last `tensor`.
"""
