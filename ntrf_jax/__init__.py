"""Neural tangent random features, kernels and generalization bounds (Cao and Gu, 2019) in JAX."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi, and each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
