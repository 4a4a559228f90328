"""What the runtimes of all GPUs share. Each back end's device has the methods that these call."""
