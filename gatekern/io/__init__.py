"""A model as a config plus tensors: its checkpoint, its file, warm starts, and older formats."""
