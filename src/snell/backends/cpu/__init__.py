"""The CPU: C with vector extensions, compiled by the `ziglang` wheel and run on a thread pool."""
