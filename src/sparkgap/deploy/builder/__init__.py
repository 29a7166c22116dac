"""Builds a recipe for a model that the user only names, from its configuration, chat template and headers."""
