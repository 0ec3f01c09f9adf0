"""Planning a run's tasks, running them here or on Dask, and recording their results."""
