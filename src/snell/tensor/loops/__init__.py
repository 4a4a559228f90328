"""Loops and branches: `scan`, `while_loop` and `cond`.

`control` checks what the user wrote, and traces each body once as a `Subgraph`. A record in
`records` holds the traced loop, for transforms such as a gradient. `lowering` turns it into nodes,
after `motion` has moved out of the body whatever is better done for all steps at once.
`mapping` is `vmap`, and `recurrences` derives the chunked forms of a scan.
"""
