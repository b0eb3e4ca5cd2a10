"""From an attack and a trainer to evidence, and from evidence to a verdict."""
