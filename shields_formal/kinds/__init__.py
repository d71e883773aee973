"""How each kind of formal shield is built and stored, and the order among constructed ones."""
