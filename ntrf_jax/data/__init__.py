"""Data sources, binary tasks, preprocessing and label noise, in NumPy."""
