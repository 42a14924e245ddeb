"""One benchmark a module: `python -m benchmarks.gradients`. See docs/performance.md."""

import os

# JAX would otherwise reserve three quarters of a GPU that PyTorch has to share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
