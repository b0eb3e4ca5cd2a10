"""Lower and upper bounds on ε. NumPy and SciPy only: nothing here loads TensorFlow."""
