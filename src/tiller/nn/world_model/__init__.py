"""Dreamer's world model, and the policy that acts from it."""
