"""`load` is in file.py."""

from .file import load

__all__ = ["load"]
