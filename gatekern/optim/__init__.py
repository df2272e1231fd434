"""Optimizers for models with large embedding tables.

A dense optimizer rewrites every row of a table at every step. Give the table sparse gradients
(`sparse=True`), and these optimizers update only the rows that the batch used. One of them serves
the whole model, dense layers included.

Start with `TableAdam`. Take `RowwiseAdagrad` if the tables leave no room for optimizer state of
their own size.
"""

from .rules import RowwiseAdagrad, TableAdam

__all__ = ["RowwiseAdagrad", "TableAdam"]
