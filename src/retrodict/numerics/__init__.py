"""Array validation, solvers and linear algebra, without I/O."""
