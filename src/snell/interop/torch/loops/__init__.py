"""PyTorch's control flow and recurrent layers, as snell's loops."""
