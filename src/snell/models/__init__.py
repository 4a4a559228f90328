"""Model families, each written once in `snell.nn`, and the checkpoints that they are read from."""
