"""How a graph runs: plan, threads and processes, checkpoints, the loader and the report."""
