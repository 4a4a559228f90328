"""`snell build`: a program as a C library or a WebAssembly module, which needs no Python.

Its kernels and its runtime (`backends/cpu/c/runtime.c`) are those that Python runs. `c/library.c`
does around them what `Program` does, from the tables that `description` writes.
"""
