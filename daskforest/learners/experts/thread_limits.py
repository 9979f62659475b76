"""Make scikit-learn, BLAS and OpenMP deterministic and safe to call from Dask's threads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController


@cache
def _get_threadpool_controller() -> "ThreadpoolController":
    import sklearn.linear_model  # noqa: F401 (the controller finds only the libraries that are already loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _NativeThreadLimiter:
    """Limits BLAS and OpenMP to one thread, because the rounding of their sums depends on the thread count.

    The BLAS limit and the warning filters apply to the whole process, so the first thread to enter sets them and the
    last one to exit restores them. The OpenMP limit applies to the calling thread only.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_active_threads = 0
        self._process_settings = ExitStack()

    def _apply_process_settings(self) -> None:
        from scipy.linalg import LinAlgWarning
        from sklearn.exceptions import ConvergenceWarning

        self._process_settings.enter_context(_get_threadpool_controller().select(user_api="blas").limit(limits=1))
        self._process_settings.enter_context(warnings.catch_warnings())
        # These would repeat for each region, and advise changing parameters that the user cannot set.
        warnings.filterwarnings("ignore", category=LinAlgWarning)
        warnings.filterwarnings("ignore", "Number of distinct clusters|lbfgs failed|.*Newton", ConvergenceWarning)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._n_active_threads:
                self._apply_process_settings()
            self._n_active_threads += 1
        try:
            with _get_threadpool_controller().select(user_api="openmp").limit(limits=1):
                yield
        finally:
            with self._lock:
                self._n_active_threads -= 1
                if not self._n_active_threads:
                    self._process_settings.close()


limit_native_threads = _NativeThreadLimiter()
