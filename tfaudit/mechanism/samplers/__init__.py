"""How batches are drawn. Importing a sampler's file makes its name known."""

from tfaudit.mechanism.samplers import poisson, shuffle
