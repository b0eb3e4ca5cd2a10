"""Measures whether a trainer is DP-SGD, and names what is wrong."""
