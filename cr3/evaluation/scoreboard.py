from cr3.evaluation.saved import Results

__all__ = ["Results"]
