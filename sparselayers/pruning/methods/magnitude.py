"""Magnitude: Han et al. 2015. The smallest weights go, which is every method's default."""

from sparselayers.pruning.methods.base import Method, register


@register
class Magnitude(Method):
    name = "magnitude"
