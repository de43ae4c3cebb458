"""The TD3 update, in Keras 3. It does not depend on Gymnasium, files or the terminal."""
