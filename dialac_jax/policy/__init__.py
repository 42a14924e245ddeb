"""Networks, the policy file, and readers for other libraries' checkpoints."""
