"""KServe's inference protocol, over the graphs that are deployed."""
