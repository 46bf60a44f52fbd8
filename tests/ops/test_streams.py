"""What is asked of CUDA's streams, which are imitated here."""

import threading

import pytest
import torch

import sparselayers as sl
from sparselayers.core import caching
from sparselayers.core.positions import transposed


class Event:
    has_happened = False

    def query(self):
        return self.has_happened


class Stream:
    def __init__(self):
        self.recorded, self.awaited = [], []

    def record_event(self):
        self.recorded.append(Event())
        return self.recorded[-1]

    def wait_event(self, event):
        self.awaited.append(event)


@pytest.fixture
def new_stream(gpu, monkeypatch):
    """Makes a stream, which becomes the current one."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(caching, "are_graph_trees_loaded", lambda: False)

    def make():
        stream = Stream()
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
        return stream

    return make


def test_a_second_stream_waits_for_a_cache_until_it_is_written(new_stream, monkeypatch):
    first, pattern = new_stream(), sl.SparsityPattern([0, 1, 2], [1, 0], (2, 3))
    transposed(pattern)
    (written,), second = first.recorded, new_stream()
    transposed(pattern)
    assert second.awaited == [written]
    with monkeypatch.context() as patch:  # a capture may neither ask an event nor wait for it
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        patch.delattr(Event, "query")
        transposed(pattern)
    written.has_happened = True
    transposed(pattern)
    monkeypatch.delattr(Event, "query")
    transposed(pattern)
    assert second.awaited == [written]


def test_a_cache_is_built_on_the_callers_stream_and_opens_no_other_gpu(new_stream, monkeypatch):
    stream, chosen = new_stream(), []
    monkeypatch.setattr(caching, "are_graph_trees_loaded", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "set_stream", lambda s: chosen.append((s, threading.get_ident()))
    )
    builder = caching.built_to_last(threading.get_ident, torch.ones(1))
    assert builder != threading.get_ident()
    assert chosen == [(stream, builder)]
