"""Adapts Gymnasium environments to batches of flat observations and normalized actions."""
