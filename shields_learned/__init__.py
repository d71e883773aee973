"""The learned multi-horizon viability shield. It never sees damage."""
