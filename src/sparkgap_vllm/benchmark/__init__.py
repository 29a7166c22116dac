"""Times the EXL3 kernels on the GPU at hand. `sparkgap report --measure` runs it in the recipe's image."""
