from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from daer_core.nn.devices import CPU, map_batches


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_batches_come_back_in_order_and_few_are_read_ahead(three_threads):
    batches = iter(range(50))
    results = map_batches(lambda batch: (batch, torch.get_num_threads()), batches, CPU)
    assert next(results) == (0, 1)
    skipped = next(batches)
    assert skipped < 10
    assert list(results) == [(batch, 1) for batch in range(1, 50) if batch != skipped]


def test_a_failed_batch_leaves_later_work_all_its_threads(three_threads):
    with pytest.raises(ZeroDivisionError):
        list(map_batches(lambda batch: 1 / batch, range(-9, 9), CPU))
    with ThreadPoolExecutor(1) as later:
        assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (3, 3)
