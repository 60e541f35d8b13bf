"""Searches for posterior mass that the draws lack, independent of the sampler."""
