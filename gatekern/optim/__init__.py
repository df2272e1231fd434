"""Optimizers for a whole model, whose cost on a table follows the batch and not the table."""

from .rules import RowwiseAdagrad, TableAdam

__all__ = ["RowwiseAdagrad", "TableAdam"]
