"""Tool calls, in each model's own form.

`deriving` learns a `CallForm` from a chat template. The form then gives the grammar that holds a
call to its tool (`rules`), the way to read one (`parsing`), and the way to write one (`history`).
"""
