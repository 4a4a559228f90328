"""What a traced function takes from outside its array arguments, and when that has changed.

`reach` finds the places that the function can read, from the names that `mentions` finds in its
code. `guards` reads those places again before each later call. `recording` makes the arrays among
them hidden inputs of the graph, and `watching` tells it which of them another library has read.
"""
