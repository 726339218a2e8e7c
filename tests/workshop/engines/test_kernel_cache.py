"""A damaged kernel cache or a full disk costs only the time to compile again."""

import numpy as np
import pytest

from workshop.engines.errors import NotCompiled

from helpers.processes import posix


def double(x):
    x[0] *= 2


@pytest.fixture
def doubled(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, with its cache in the test's folder."""
    monkeypatch.setattr(pytest.importorskip("numba").config, "CACHE_DIR", str(tmp_path))
    from workshop.engines.fused import jit

    def run(may_compile, dtype=np.float32):
        with jit.compiling(may_compile):
            jit.entry_point(double)(x := np.array([21], dtype))
        return x.item()

    return run


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: bytes(len(b))])
def test_a_damaged_kernel_is_not_cached_and_is_made_again(doubled, tmp_path, suffix, damage):
    for may_compile in (False, True):
        assert doubled(True) == doubled(False) == 42
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(damage(file.read_bytes()))
        if may_compile:
            assert doubled(True) == doubled(False) == 42
        else:
            with pytest.raises(NotCompiled):
                doubled(False)


@posix
def test_a_full_disk_does_not_end_the_run_or_leave_a_wrong_kernel(doubled, tmp_path, capsys):
    import resource

    doubled(True, np.int64)
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    index.write_bytes(b"")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (code.stat().st_size // 2, limits[1]))  # an index fits, and code does not
    try:
        assert doubled(True) == doubled(True) == 42
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.count("the kernels cannot be kept") == 1
    assert list(index.parent.iterdir()) == [index]
    assert doubled(True) == doubled(False) == 42
