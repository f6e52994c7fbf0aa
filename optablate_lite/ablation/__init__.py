"""Ablating heads, MLPs and hook points: the six methods, the fit of the best constant, and the gaps."""
