"""Mixtures: named rows blended by exact quotas, and the orders that blend them."""

from streamtok.mixing.building import mix

__all__ = ["mix"]
