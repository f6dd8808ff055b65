from cr3.evaluation.saved import read_predictions, write_predictions

__all__ = ["read_predictions", "write_predictions"]
