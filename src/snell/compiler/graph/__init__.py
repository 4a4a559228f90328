"""Passes from graph to graph: fold constants, rematerialise, and cut into regions."""
