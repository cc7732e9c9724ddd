"""Recipes: a run's data as one YAML file, which says the same as a few calls would."""
