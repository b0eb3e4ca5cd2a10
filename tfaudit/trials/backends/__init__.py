"""Who trains a trial: the built-in engine, or a user's trainer."""
