"""A damaged kernel cache or a full disk costs only the time to compile again, and a stale kernel never runs."""

import importlib
import shutil
import sys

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


def test_an_upgrade_of_an_imported_kernel_is_compiled_although_the_install_is_not_writable(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("numba").config, "CACHE_DIR", "")
    from workshop.engines.fused import jit

    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "user"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "__pycache__").touch()  # a file in the folder's place stops even root
    shutil.copy(jit.__file__, "its_jit.py")
    outer = "import its_jit, its_inner\n@its_jit.entry_point\ndef scale(x): x[0] *= its_inner.factor()"
    (tmp_path / "its_outer.py").write_text(outer)

    def run(factor, may_compile):
        (tmp_path / "its_inner.py").write_text(f"import its_jit\n@its_jit.kernel\ndef factor(): return {factor}")
        importlib.invalidate_caches()
        with jit.compiling(may_compile):
            importlib.import_module("its_outer").scale(x := np.ones(1))
        for name in ("its_jit", "its_inner", "its_outer"):
            del sys.modules[name]
        return x.item()

    assert [run(2, True), run(2, False), run(3, True), run(3, False)] == [2, 2, 3, 3]
