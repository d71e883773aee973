"""Studies: the comparison over a grid of maps, scenarios, training seeds, τ and ν."""

from compare.study.run import study

__all__ = ["study"]
