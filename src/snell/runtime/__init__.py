"""Running what the compiler made: programs, calls, arrays and memory."""
