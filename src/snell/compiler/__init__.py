"""From a graph of primitives to searched kernels. `pipeline` strings the stages together."""
