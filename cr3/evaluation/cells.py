"""What a benchmark's cells mean."""

from cr3.evaluation.benchmark_cells import text_cell, tidy

__all__ = ["text_cell", "tidy"]
