"""Diagnoses deep Q-learning policies. A policy is a function from one observation to Q-values.

    import dialac_jax as dx

    policy = dx.load_policy("TimePilot")
    trace = dx.rollout(policy, episodes=1, max_steps=500)
    dx.spearman(trace.measured.advantage[0], trace.measured.grad_norm[0])

Names load on first use, so that the command line starts at once. `__init__.pyi` lists them.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
