"""The report's template, and the comparison of runs that it shares with the grids."""
