"""An emulator for many unknowns: a small neural network between two subspaces."""
