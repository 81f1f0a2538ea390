"""Weights of 8 or 4 bits, which stay so in device memory."""
