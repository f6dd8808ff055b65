"""The machinery of filter_data.py: its sample, its saved scores, its ranks and its summary."""
