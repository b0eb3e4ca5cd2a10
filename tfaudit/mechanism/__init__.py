"""What is claimed: the run, its batches, its neighbours and its ε. No TensorFlow."""
