"""Ready trainers for other libraries. Each runs in that library's own environment."""
