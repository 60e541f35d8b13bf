"""POD, hyper-reduction, and the reduced models built with them."""
