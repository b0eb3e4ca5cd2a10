"""DP-SGD for Keras: clipping, noise, sampling, the optimizer and the model."""
