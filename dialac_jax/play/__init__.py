"""The episode as a value, and the one loop that plays any mix of them."""
