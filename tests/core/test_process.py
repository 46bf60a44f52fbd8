import pytest

from sparselayers.core.process import finish


@pytest.mark.parametrize(
    ("error", "expected"), [(KeyboardInterrupt, "ababc"), (SystemExit, "ababc"), (OSError, "ab")]
)
def test_steps_start_over_only_after_an_interruption(error, expected):
    taken = []

    def fail_once():
        taken.append("b")
        if taken.count("b") == 1:
            raise error

    with pytest.raises(error):
        finish(lambda: taken.append("a"), fail_once, lambda: taken.append("c"))
    assert "".join(taken) == expected
