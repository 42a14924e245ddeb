"""The evaluate stage, and the traces that it makes."""
