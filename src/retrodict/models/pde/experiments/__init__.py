"""Several experiments on one mesh, as one model whose state holds theirs one after another."""
