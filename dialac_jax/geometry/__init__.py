"""Functions of a Q function at a state: DIAL-AC's quantities and theory, Q statistics, bounds."""

from dialac_jax.geometry import theory as theory
