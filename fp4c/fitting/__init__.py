"""Choosing the quantized weights and input transforms."""
