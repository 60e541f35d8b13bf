"""The models of several data sets, lowered to one model with flat outputs."""
