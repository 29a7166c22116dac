"""A model's files: on the hub, or in a folder of the user's."""
