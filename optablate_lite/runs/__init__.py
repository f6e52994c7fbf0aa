"""Run folders: budgets, units of work, resuming, and the manifest."""
