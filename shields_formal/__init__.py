"""Exact values, the formal shields, and exact evaluation of an agent under a shield."""

from shields_formal.exact import action_viability, optimal_policy, reach_probability, viability
from shields_formal.policies import policy_table

__all__ = ["action_viability", "optimal_policy", "policy_table", "reach_probability", "viability"]
