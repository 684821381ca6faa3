"""Gradients, the expert-parallel layer, and what keeps its parameters apart from other ranks'."""
