"""How fast a server decodes and prefills."""
