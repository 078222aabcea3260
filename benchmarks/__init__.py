"""Speed, measured. `python -m benchmarks` runs every suite."""
