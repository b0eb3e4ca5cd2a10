"""A result as text, JSON, HTML and plots."""
