"""The `snell` command."""
