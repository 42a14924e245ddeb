"""Proportional sampling from a (row, column) table of weights."""

import numpy as np

from dialac_jax.errors import DialacError


class Priorities:
    """A sum tree of two levels. Sums are recomputed, never adjusted, so they cannot drift."""

    def __init__(self, rows: int, columns: int) -> None:
        self.weights = np.zeros((rows, columns))
        self.row_sums = np.zeros(rows)
        self.largest = 1.0

    def set(self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> None:
        if not np.isfinite(weights).all():
            raise DialacError("A replay priority is not finite.")
        self.weights[rows, columns] = weights
        self.row_sums[rows] = self.weights[rows].sum(-1)
        self.largest = float(np.max(weights, initial=self.largest))

    def sample(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns, each pair drawn in proportion to its weight and never with weight 0."""
        # Draws lie in (0, total], so the first running sum that reaches one has just grown.
        row_draws, column_draws = 1 - rng.random((2, count))
        running = np.cumsum(self.row_sums)
        rows = np.searchsorted(running, row_draws * running[-1])
        running = np.cumsum(self.weights[rows], axis=1)
        return rows, np.argmax(running >= column_draws[:, None] * running[:, -1:], axis=1)
