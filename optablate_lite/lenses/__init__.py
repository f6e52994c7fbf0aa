"""Lenses: what a model expects, part of the way through. Start with `lens.py`, and then `job.py`."""
