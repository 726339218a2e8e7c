"""The installed package, outside the checkout, beside a user's own config.py and model.py."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from workshop.install.imports import prefixed

from helpers.common import ROOT, copy_of_the_source

EXTRAS = ["numba", "huggingface_hub", "safetensors", "matplotlib", "gguf", "pyarrow", "transformers", "fastapi"]


def python(*arguments, check=True):
    """With the folder `site` on the path, and every optional package hidden."""
    env = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, encoding="utf-8")
    assert not check or result.returncode == 0, result.stderr
    return result


def install(*target):
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", *target)
    Path("site/sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))")


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_works_with_only_the_required_packages():
    pytest.importorskip("build")
    python("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = Path("dist").glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"flashmini"}
    install(wheel)
    for name in ("config", "model", "support", "train"):
        Path(f"{name}.py").write_text("raise SystemExit('the wrong module')")

    def flashmini(command, check=True):
        return python("-m", "flashmini", *command.split(), check=check)

    result = flashmini("generate --spec --num-samples 2 --device cpu")
    assert (
        result.stdout.startswith("Once upon a time")
        and "model: bundled" in result.stderr
        and ".[fast]" in result.stderr
    )
    trained = flashmini("train --steps 2 --evals 1 --n-layers 1").stderr
    assert ".[plot]" in trained and "try: flashmini generate --ckpt checkpoints/best.pt" in trained
    assert "synthetic" in flashmini("generate --spec --max-new-tokens 5").stderr
    assert "mtp" in flashmini("evaluate --num-samples 1 --max-new-tokens 5").stdout
    checked = flashmini("check --draft ngram --samples 1 --seconds 600", check=False)
    assert checked.returncode == 1 and checked.stdout.count("PASS") == 9 and "INCONCLUSIVE whole" in checked.stdout
    usage = flashmini("distill --help").stdout
    assert "--unroll" in usage and "flashmini generate --ckpt" in usage and "python " not in usage
    for command, extra in [
        ("export", "hub"),
        ("export --format gguf", "gguf"),
        ("generate --ckpt a/b", "hub"),
        ("serve", "serve"),
    ]:
        assert f".[{extra}]" in flashmini(command, check=False).stderr
    code = "from flashmini import Generator; print(Generator.load().stream('a', max_new_tokens=1).finish()['tokens'])"
    assert python("-c", code).stdout == "1\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_install_from_a_git_url_has_the_bundled_weights():
    pytest.importorskip("hatchling")
    copy = shutil.copytree(ROOT, "repo", ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "checkpoints"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
    install("git+" + Path(copy).absolute().as_uri())
    result = python("-m", "flashmini", "generate", "--draft", "dflash", "--max-new-tokens", 9, "--device", "cpu")
    assert result.stdout.startswith("Once upon a time") and "speculative" in result.stderr


OWN_CONFIG = """
import flashmini.model, config, model
from flashmini.config import UserError
print(flashmini.model.__file__, config.MINE, model.MINE, flashmini.model.UserError is UserError, sep="\\n")
"""


@pytest.mark.slow
def test_an_editable_install_runs_the_checkout_and_shadows_no_module_of_the_users():
    pytest.importorskip("hatchling")
    install("-e", ROOT)
    for name in ("config", "model"):
        Path(f"{name}.py").write_text(f"MINE = 'my {name}'")
    assert python("-m", "flashmini", "generate", "--prompt", "Once", "--max-new-tokens", 3).stdout.startswith("Once")
    assert python("-c", OWN_CONFIG).stdout.splitlines() == [str(ROOT / "model.py"), "my config", "my model", "True"]


@pytest.mark.parametrize(
    ("bare", "packaged"),
    [
        ("import config  # why", "from flashmini import config  # why"),
        ("import config as c", "from flashmini import config as c"),
        ("if 1:\n    from dataio.bpe import a", "if 1:\n    from flashmini.dataio.bpe import a"),
        ("import configparser\nfrom models import a", "import configparser\nfrom models import a"),
    ],
)
def test_imports_get_the_packages_name(bare, packaged):
    assert prefixed(bare, "a.py") == packaged


@pytest.mark.parametrize("line", ["import dataio.bpe", "import os, model", "if 1: from config import flag"])
def test_the_build_fails_on_an_import_that_stays_bare(line, tmp_path):
    pytest.importorskip("hatchling")
    from workshop.install.hook import package_sources

    copy = copy_of_the_source(tmp_path)
    (copy / "workshop/mine.py").write_text(f"\n{line}\n")
    with pytest.raises(ImportError, match="mine.py:2: this import of"):
        package_sources(copy, editable=False)
