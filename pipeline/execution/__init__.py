"""Planning a run's tasks, running them in this process or on Dask, and recording their results.

To follow a run, start at `pipeline/extract.py`, and then read `plan`, `local`, `worker`, `tasks/run` and `ledger`.
"""
