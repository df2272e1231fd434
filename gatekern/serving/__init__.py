"""Inference with frozen weights: rankers, and exported programs."""
