"""Experiment files. Each has a `get_config()`, and its docstring gives its command and its cost."""
