"""Rollout and replay buffers. Names load on first use, so that on-policy runs never import Numba."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
