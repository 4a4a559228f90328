"""From definitions to kernels: what is fused, what is split among threads, and the layouts."""
