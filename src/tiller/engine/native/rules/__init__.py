"""How each of torch's operators is lowered. Importing a module here registers its rules."""

from tiller.engine.native.rules import indexing, optimizers, pointwise, products, reductions

__all__ = ["indexing", "optimizers", "pointwise", "products", "reductions"]
