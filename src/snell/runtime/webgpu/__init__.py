"""The `webgpu` device."""
