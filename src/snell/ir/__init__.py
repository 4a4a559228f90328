"""What a model is: dtypes, symbolic sizes, a graph of primitives, and what each one means."""
