from types import SimpleNamespace

from sparselayers.core import progress


def test_a_log_gets_a_line_now_and_then_and_at_the_end(monkeypatch, capsys):
    lines, clock = [], SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    with progress.logging_progress(lines.append):
        for _ in progress.track("abcde", "Blocks"):
            for _ in progress.track(iter("xy"), "Batches"):
                pass
            clock.now += 10
    assert lines == [
        "Blocks: 2 of 5, 0:00:30 left",
        "Blocks: 4 of 5, 0:00:10 left",
        "Blocks: 5 of 5 in 0:00:50",
    ]
    assert list(progress.track("ab", "Unasked")) == ["a", "b"]
    assert (len(lines), capsys.readouterr().err) == (3, "")
