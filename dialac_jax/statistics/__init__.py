"""Correlations along an episode, and intervals over episodes."""
