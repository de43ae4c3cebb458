"""Trained networks as graphs of NumPy operations, which run without a framework."""
