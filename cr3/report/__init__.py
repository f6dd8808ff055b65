"""The machinery of tools/report.py and tools/experiments.py. No torch."""
