"""What the benchmarks need to run the other side."""
