"""`rd.Likelihood`: a likelihood from a user's log-density of each datum."""
