"""The `dialac` command."""
