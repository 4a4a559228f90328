"""Schedules for a CPU: a task is one thread's work, in vectors and register tiles."""
