"""Training data as arrays: from TFDS, from files and from Python."""
