"""The six ablation methods, and the sweep over components."""
