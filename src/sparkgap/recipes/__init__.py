"""Recipes: what to serve and how, and the settings that a user may change."""
