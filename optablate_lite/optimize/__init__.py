"""The training loop, its optimisers, and the Fisher expansion that gives a fit its fast start."""
