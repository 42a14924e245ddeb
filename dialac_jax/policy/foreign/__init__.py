"""Readers for other libraries' checkpoints. Nothing in a file is ever run."""
