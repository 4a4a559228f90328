"""Joins the layers: from functions, through the compiler, the cache and a device, to a program."""
