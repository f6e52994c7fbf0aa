"""The training loop for constants, and the fast start."""
