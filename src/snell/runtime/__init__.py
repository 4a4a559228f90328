"""Running what the compiler made: programs, memory, the cache and the timing process."""
