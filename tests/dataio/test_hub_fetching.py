"""Loading a model by its id, from a stand-in for the Hub that each test starts on this machine."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from config import UserError
from dataio.hub_files import is_hugging_face, snapshot
from workshop.models import hub

from helpers.hub_folders import assert_logits_equal, saved


class FakeHub(BaseHTTPRequestHandler):
    """Serves each local folder as someone/FOLDER, and refuses as the Hub does."""

    def do_HEAD(self):
        folder, rest = self.path.partition("?")[0].partition("someone/")[2].partition("/")[::2]
        files = {path.name: path.read_bytes() for path in Path(folder).glob("*")}
        status, code, data = 200, "", files.get(rest.split("/")[-1], b"")
        if self.server.down:
            status, data = 503, b""
        elif not files:
            status, code = {"gated": (403, "GatedRepo")}.get(folder, (404, "RepoNotFound"))
        elif rest.startswith("tree"):
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
            data = json.dumps(listing).encode()
        elif self.path.startswith("/api"):
            data = json.dumps({"id": f"someone/{folder}", "sha": "a" * 40}).encode()
        self.server.asked.append(self.path)
        self.send_response(status)
        for header in {
            "X-Error-Code": code,
            "X-Repo-Commit": "a" * 40,
            "ETag": hashlib.sha256(data).hexdigest(),
            "Content-Length": len(data),
        }.items():
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    library = pytest.importorskip("huggingface_hub")
    with HTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.down, server.asked, address = False, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(library.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(library, "snapshot_download", partial(library.snapshot_download, endpoint=address))
        monkeypatch.setattr(library, "list_repo_files", library.HfApi(address).list_repo_files)
        yield server
        server.shutdown()
    snapshot.cache_clear()


def test_loading_by_id_fetches_only_what_is_read(fake_hub, capsys):
    theirs = saved()
    for name in ("model/modeling.py", "model/pytorch_model.bin", "pickled/pytorch_model.bin", "someone/notes.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("unread")
    assert is_hugging_face("someone/model") and not is_hugging_face("checkpoints/dflash")
    assert_logits_equal(theirs, "someone/model")
    assert not any(path.endswith((".py", ".bin")) for path in fake_hub.asked)
    capsys.readouterr()
    for name, cause in {"gated": "is gated", "missing": "nor a public model", "pickled": "pickled weights"}.items():
        with pytest.raises(UserError, match=cause):
            hub.load(f"someone/{name}")
    assert not capsys.readouterr().err


def test_an_adapter_beside_the_weights_is_refused_before_they_are_fetched(fake_hub):
    saved()
    Path("model/adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="PEFT adapter beside"):
        hub.load("someone/model")
    assert not any(path.endswith(".safetensors") for path in fake_hub.asked)


@pytest.mark.parametrize("listed", [True, False])  # older versions of the library keep no listing of the files
def test_a_cached_snapshot_loads_while_the_hub_is_down(fake_hub, listed):
    theirs = saved()
    folder = Path(pytest.importorskip("huggingface_hub").snapshot_download("someone/model"))
    if not listed:
        shutil.rmtree(folder.parent.parent / "trees", ignore_errors=True)
    fake_hub.down, fake_hub.asked = True, []
    assert_logits_equal(theirs, "someone/model")
    assert len(fake_hub.asked) <= 3  # with no retries
    with pytest.raises(UserError, match="cannot fetch.*503.*connection"):
        hub.load("someone/other")
