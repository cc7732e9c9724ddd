"""Recipes: a run's data as one YAML file, which says the same as a few calls would."""

from streamtok.recipes.building import training_rows, validation_rows
from streamtok.recipes.edits import continuing, naming_edits
from streamtok.recipes.schema import Recipe, read_recipe

__all__ = [
    "Recipe",
    "continuing",
    "naming_edits",
    "read_recipe",
    "training_rows",
    "validation_rows",
]
