"""A step of a Session. Ops judge it and hold its update back, and Python puts back the rest."""
