"""Models of a system's dynamics, fitted to its logs."""
