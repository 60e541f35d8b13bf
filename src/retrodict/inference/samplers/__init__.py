"""The selection, start and warm-up of a sampler for a given target."""
