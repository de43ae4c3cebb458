"""Acts in environments: exploring to collect transitions, and running episodes to evaluate."""
