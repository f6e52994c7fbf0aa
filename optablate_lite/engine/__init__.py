"""Run any span of a TransformerLens model fast, with values replaced."""
