"""Double DQN: losses, replay and the training loop."""
