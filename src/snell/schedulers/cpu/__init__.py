"""Schedules for a CPU. A task is one thread's work, in vectors and register tiles.

`recipe` turns decisions into a schedule. `space` has each decision's legal options, and
`heuristics` says which to try first. `emit` writes the schedule out as a loop nest.
"""
