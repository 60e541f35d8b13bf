"""Control of the number of BLAS threads."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _get_controller() -> ThreadpoolController:
    """Return the thread-pool controller, which is created on the first call."""
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)

    return ThreadpoolController()


def use_single_thread() -> AbstractContextManager[Any]:
    """Return a context manager that limits BLAS to one thread.

    Threads slow narrow factorisations down, and make round-off depend on their number.
    """
    return limit_blas_threads(1)


def limit_blas_threads(count: int) -> AbstractContextManager[Any]:
    """Return a context manager that limits BLAS to `count` threads."""
    return _get_controller().limit(limits=count, user_api="blas")


def get_blas_thread_count() -> int:
    """Return the number of threads that BLAS may currently use."""
    libraries = _get_controller().select(user_api="blas").lib_controllers
    return max((library.num_threads for library in libraries), default=1)
