"""Train, evaluate and diagnose: each turns a config and a work directory into files."""
