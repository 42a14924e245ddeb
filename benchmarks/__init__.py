"""One benchmark a module: `python -m benchmarks.gradients`. See docs/performance.md."""
