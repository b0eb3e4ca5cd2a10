"""Probes of a trainer: each measures one property of DP-SGD, and names what breaks it."""
