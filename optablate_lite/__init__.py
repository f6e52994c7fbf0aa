"""Optimal ablation for TransformerLens models."""
