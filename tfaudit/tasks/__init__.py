"""What a model is for: its loss, what is read from its outputs, and its utility."""
