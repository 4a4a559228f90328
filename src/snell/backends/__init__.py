"""Devices. Each gives the core its hardware and instructions, prints loop nests and runs them."""
