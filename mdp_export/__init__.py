"""The explicit MDP as arrays; Crackworld and other models to and from it; the bridge to Storm."""

from mdp_export.lattice import CrackworldMDP
from mdp_export.mdp import MDP, Transitions
from mdp_export.storm_process import StormError, storm_available

__all__ = ["MDP", "CrackworldMDP", "StormError", "Transitions", "storm_available"]
