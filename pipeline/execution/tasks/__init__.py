"""One task: its steps in a worker process, the requests that it makes of the feeding process, and its limits."""
