"""A worker that hangs or dies costs one order, and a pool keeps its tasks' order."""

import os
import time
from functools import partial

import pytest

from redkey_properties.processes.pool import _on_one_thread, as_completed, in_parallel
from redkey_properties.processes.worker import HUNG, Lost, Worker

pytestmark = pytest.mark.slow


def test_a_lost_worker_is_replaced():
    tasks = [partial(time.sleep, 600), partial(os._exit, 3), partial(abs, -1)]
    answers = dict(as_completed([Worker(_on_one_thread)], tasks, timeout=2))
    assert [answers[0].how == HUNG, answers[1].how == HUNG, answers[2]] == [True, False, 1]


def test_results_come_in_order_and_a_task_that_raises_shows_why():
    results = in_parallel([partial(time.sleep, 0.5), partial(abs, -1), partial(divmod, 1, 0)], 2)
    assert [next(results), next(results)] == [None, 1]
    with pytest.raises(Lost, match="ZeroDivisionError"):
        next(results)
