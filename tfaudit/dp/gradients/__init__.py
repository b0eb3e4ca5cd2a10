"""Per-example gradients, with ghost clipping where it is exact."""
