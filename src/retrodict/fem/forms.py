"""Assembly of a user's scikit-fem forms."""

from copy import copy
from functools import wraps
from typing import Any

import skfem

from retrodict.models.realvalues import reject_complex


def assemble_form(form: Any, basis: Any, name: str) -> Any:
    """Return the matrix or vector of `form` on `basis`, or `form` itself if it is assembled.

    scikit-fem casts a complex integrand to the form's real dtype, so the integrand is checked.
    """
    if not isinstance(form, skfem.BilinearForm | skfem.LinearForm):
        return form
    integrand = form.form

    @wraps(integrand)
    def evaluate_integrand(*arguments: Any) -> Any:
        """Return the integrand's values, which must be real."""
        reject_complex(values := integrand(*arguments), f"The form {name}")
        return values

    checked_form = copy(form)
    checked_form.form = evaluate_integrand
    checked_form.nthreads = 0  # an exception in a thread would be lost
    return checked_form.assemble(basis)
