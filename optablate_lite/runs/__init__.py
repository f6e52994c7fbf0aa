"""Running a job: budgets, units of work, run folders, resuming and Dask. It knows no application."""
