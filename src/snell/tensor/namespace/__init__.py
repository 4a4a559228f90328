"""The functions of `snell` that `torch` has too: `factories`, `joins`, and those for `methods`."""
