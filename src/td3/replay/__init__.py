"""Stored transitions, and how batches are sampled from them. It uses only NumPy."""
