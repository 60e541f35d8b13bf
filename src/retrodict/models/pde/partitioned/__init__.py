"""One solve of a model of Kronecker operators, on several processes or on a GPU."""
