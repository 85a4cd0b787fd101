import threading

import numpy  # noqa: F401
import pytest
from threadpoolctl import ThreadpoolController

from sg_retrieval.search.threads import _BlasLimit, map_in_threads


def test_blas_limit_lasts_until_last_search_ends_and_restores_setting():
    controller, limit = ThreadpoolController().select(user_api="blas"), _BlasLimit()

    def get_thread_counts():
        return {library["num_threads"] for library in controller.info()}

    with controller.limit(limits=2):
        with limit:
            with limit:
                assert get_thread_counts() == {1}
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}


@pytest.mark.parametrize("thread_count", [1, 2, 8])
def test_map_in_threads_keeps_order_and_survives_nesting(thread_count):
    def sum_products(factor):
        return sum(map_in_threads(factor.__mul__, range(10), thread_count))

    assert map_in_threads(sum_products, range(40), thread_count) == [45 * factor for factor in range(40)]


def test_map_in_threads_raises_error_of_other_thread():
    barrier, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def fail_in_worker(_):
        barrier.wait()
        if threading.current_thread() is not caller:
            raise LookupError

    with pytest.raises(LookupError):
        map_in_threads(fail_in_worker, range(2), 2)
