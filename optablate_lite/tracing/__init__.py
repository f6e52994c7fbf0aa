"""Causal tracing: corrupt a fact's subject, restore some layers, and see how much of the answer returns."""
