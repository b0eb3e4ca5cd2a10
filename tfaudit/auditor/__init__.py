"""Runs audits: paired trials, one run with many canaries, and probes of an implementation."""
