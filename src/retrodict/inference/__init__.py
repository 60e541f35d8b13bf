"""The policy, the planner and the strategies that turn a problem into checked draws."""
