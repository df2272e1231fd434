"""Each op's formula in plain PyTorch: its definition, and the `reference` backend. Internal."""
