"""Reduction of linear experiments with one operator to one basis and one reduced operator."""
