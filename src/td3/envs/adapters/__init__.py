"""One batched interface over single environments, worker processes and vector environments."""
