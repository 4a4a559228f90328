"""Apple's, AMD's and Intel's GPUs, through wgpu. docs/backends.md says how WGSL's gaps are met."""
