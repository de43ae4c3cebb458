"""Off-policy evaluation: a policy's return, estimated from a dataset without an environment."""
