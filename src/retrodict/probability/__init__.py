"""Priors, fields, likelihoods, `Problem`, and the densities that approximate a posterior."""
