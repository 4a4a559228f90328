"""What all GPUs share. A task is a block's work, and each stage's tile is spread over its threads.

`recipe` turns decisions into a schedule, and `emit` writes that out as one thread's program.
"""
