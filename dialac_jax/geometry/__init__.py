"""Functions of a Q function at a state: DIAL-AC's quantities and theory, Q statistics, bounds."""
