"""The compiled loop: training on a JAX environment without leaving the device."""
