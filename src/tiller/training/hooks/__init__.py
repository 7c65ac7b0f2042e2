"""What happens between updates: metrics, evaluations, checkpoints and progress."""
