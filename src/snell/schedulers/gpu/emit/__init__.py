"""Writes a block's schedule out as one thread's program."""
