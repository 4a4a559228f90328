"""Schedulers give kernels their loops. `cpu` and `gpu` are peers, and share the files here."""
