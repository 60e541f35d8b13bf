"""Execution of solves and tasks in this process, on local workers or on a cluster."""
