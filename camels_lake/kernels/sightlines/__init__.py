"""Rays along an axis of the box: the gas that they cross, and integrals along them."""
