"""Causal tracing: corrupt a fact's subject, restore some layers, and see how much of the answer returns.

`restore` has the run in which windows of layers are restored, and `gnt` and `oat` are the two corruptions.
`effects` turns the probability that is lost into effects, and `job` goes through these steps in order.
"""
