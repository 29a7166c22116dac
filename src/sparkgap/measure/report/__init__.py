"""Reports. `pages` decides what is said, once; `terminal`, `markdown` and `html` decide how it looks."""
