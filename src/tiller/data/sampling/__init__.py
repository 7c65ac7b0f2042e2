"""Batches, drawn from logs or from a replay buffer."""
