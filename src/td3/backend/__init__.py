"""What differs between TensorFlow and JAX: gradients and compilation. No RL logic is here."""
