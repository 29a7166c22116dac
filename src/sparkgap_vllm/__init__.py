"""The vLLM side of sparkgap. It imports nothing from the `sparkgap` package."""
