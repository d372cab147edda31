"""Lattice-free MMI from a flat start."""
