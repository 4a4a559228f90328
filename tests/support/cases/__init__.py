"""Tables of cases, which run on every device."""
