"""Connection, source transfer and remote environments for a Ray cluster."""
