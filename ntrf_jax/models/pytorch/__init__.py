"""PyTorch modules. PyTorch runs the model, and hands its factors to the same blocks."""
