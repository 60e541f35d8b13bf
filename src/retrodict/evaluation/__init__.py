"""The posterior as a `Target`, and the budget, caches and warm starts of its solves."""
