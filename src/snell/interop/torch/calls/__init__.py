"""PyTorch's functions, called on snell's tensors.

`names` takes those that snell has under the same name. `traced` has PyTorch say what any other is
in ATen operators, and translates those as the back end does.
"""
