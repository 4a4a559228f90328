"""Complex numbers, as pairs of real tensors. The compiler only ever sees the real ones."""
