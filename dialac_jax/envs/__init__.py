"""Environments behind one interface, with an adapter in each file."""
