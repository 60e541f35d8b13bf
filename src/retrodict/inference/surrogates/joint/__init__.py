"""Surrogates that reduce the parameters together with the state or the data."""
