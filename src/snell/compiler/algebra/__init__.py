"""Other ways to compute the same sums, found by rewrite rules in an e-graph."""
