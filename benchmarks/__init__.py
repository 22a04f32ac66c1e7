"""One script per claim. Run them as `python -m benchmarks.NAME`."""
