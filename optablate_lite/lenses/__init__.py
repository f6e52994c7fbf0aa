"""Lenses: what a model expects, part of the way through."""
