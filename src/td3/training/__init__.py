"""Connects collection, replay and the learner, and evaluates and saves the result."""
