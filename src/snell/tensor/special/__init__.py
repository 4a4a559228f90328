"""`torch.special`, written in the primitives."""
