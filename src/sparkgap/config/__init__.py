"""Finds and validates a recipe, decides its settings, and gives a LaunchSpec."""
