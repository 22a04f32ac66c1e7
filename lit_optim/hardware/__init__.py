"""Clocks, memory, sensors and kernels: the only code that asks which device this is."""
