"""An eager step. Python itself judges it, leaves its update out, and puts back what it wrote."""
