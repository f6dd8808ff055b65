"""Finding a benchmark's files in a download."""

from cr3.evaluation.benchmark_files import image_finder
from cr3.evaluation.sugarcrepe_files import category_files as sugarcrepe_files
from cr3.evaluation.sugarcrepe_files import read_rows as sugarcrepe_rows

__all__ = ["image_finder", "sugarcrepe_files", "sugarcrepe_rows"]
