"""Executors train jobs in parallel, in local processes or on a Ray cluster.

This module imports nothing, so that a worker can set its CPU affinity before it loads NumPy.
"""
