"""A fast forward pass over a copy of a model's weights, and plain hooks for what it cannot do."""
