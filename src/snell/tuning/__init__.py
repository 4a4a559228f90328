"""Trials of candidates on this machine, and the records of what won."""
