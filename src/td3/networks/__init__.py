"""The actor, the critics and the encoders, in Keras operations."""
