"""Meshes that are extruded from a plan, and weak forms on their tensor-product elements."""
