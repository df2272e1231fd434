"""Triton kernels and their launchers, installed as gatekern.kernels. Internal.

A launcher is named for the record that it takes, and yields its launches. In every tensor, each
t[i] is contiguous. A launcher may read only shapes, strides and dtypes, and must pass floats on as
they are. Nothing is specialised on the batch size and nothing is autotuned, so a new batch size
compiles nothing.
"""
