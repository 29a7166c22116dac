"""Kernels that do all that lies between two EXL3 multiplications of a DeepSeek-V4.1 layer, for a decode step's rows."""
