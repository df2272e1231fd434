"""For distinct_pairs.py. Delete this once it takes them from the op."""

from . import BilinearLinear, op

__all__ = ["Backward", "BilinearLinear", "Forward"]
Forward, Backward = op.Forward, op.Backward
