"""What users' code meets of a tensor, where PyTorch's tensors are more than values.

Inside this package's siblings a tensor never changes. Outside, one can be written, and its views
see that. `boundary` stands between the two, `aliases` knows who shares what, and `writes` has the
methods that write.
"""
