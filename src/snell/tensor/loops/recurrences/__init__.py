"""The chunked forms of a scan whose step is affine in its carries.

`affine` finds the recurrence in the traced step, in the index notation of `monomials`. `products`
and `passes` each derive a form from it, and `forms` offers those as rivals to the plain loop.
"""
