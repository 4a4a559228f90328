"""What all GPUs share. A task is a block's work, and each stage's tile is spread over its threads.

`space` has the legal options of each decision, and `heuristics` says which to try first.
`recipe` turns decisions into a schedule, and `emit` writes that out as one thread's program.
"""
