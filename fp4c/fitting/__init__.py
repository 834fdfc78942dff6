"""Choosing the quantized weights and input transforms."""

KNOBS = {}


def X(name, default):
    return KNOBS.get(name, default)
