"""Attention and the experts' products: in plain JAX, and in Pallas for a GPU or a TPU."""
