"""Models, and their per-example gradients as blocks."""
