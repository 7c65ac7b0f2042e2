"""A fitted model's network, and playing a policy in it. `models` does the fitting."""
