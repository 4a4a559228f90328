"""Holds an answer to a schema, a regex or a grammar. llguidance does the work."""
