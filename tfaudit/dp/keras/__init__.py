"""The private Keras model and optimizer, and the budget that they keep."""
