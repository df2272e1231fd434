"""Optimizers for a whole model, whose cost on a table follows the batch and not the table."""

from .adagrad import RowwiseAdagrad
from .adam import TableAdam

__all__ = ["RowwiseAdagrad", "TableAdam"]
