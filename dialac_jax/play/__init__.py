"""The one EnvPool adapter and the one rollout loop."""
