"""Multi-seed training and hyperparameter tuning, on local CPUs or on a Ray cluster."""
