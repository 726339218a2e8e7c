"""The files of a Hugging Face folder or id. Only JSON, templates and safetensors are ever fetched.

An id means its newest commit. If the Hub cannot be reached, or with HF_HUB_OFFLINE=1, it means what was cached.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import filter as matching
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from config import UserError, require
from support.console import need

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
MERGE_ADAPTER = "add it to its base with peft's merge_and_unload(), then save_pretrained() to a new folder"
SMALL_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", INDEX, ADAPTER,
)  # fmt: skip
OTHER_LAYOUTS = {
    ADAPTER: f"a PEFT adapter; {MERGE_ADAPTER}",
    "pytorch_model*.bin": "pickled weights (pytorch_model.bin); load them in transformers, then save_pretrained()",
    "*.gguf": "GGUF weights; use the model that they were made from, as config.json and safetensors",
    "*.safetensors": f"safetensors, but not as config.json and {WHOLE}; give the folder that save_pretrained() wrote",
}


def other_layout(files: Iterable[str]) -> str:
    """What these files are and how to convert them, if they are weights in a layout that is known but not read."""
    files = list(files)
    return next((advice for pattern, advice in OTHER_LAYOUTS.items() if matching(files, pattern)), "")


def files_at(path: Path) -> list[str]:
    return [file.name for file in path.iterdir()] if path.is_dir() else [path.name]


@contextmanager
def the_hub(name: str) -> Iterator[ModuleType]:
    """huggingface_hub, with each of its failures as one line."""
    hub = need("huggingface_hub", "hub", f"loading {name} from Hugging Face")
    errors = need("huggingface_hub.errors", "hub", "loading from Hugging Face")
    hub.logging.set_verbosity_error()  # its retries end in the error below
    try:
        yield hub
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated; accept its terms on huggingface.co, and set HF_TOKEN to an access token"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"{name} is neither a path here nor a public model on Hugging Face; check the name") from None
    except Exception as error:  # the HTTP client has exceptions of its own
        cause = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0][:160]
        raise UserError(
            f"{name} is not a path here, and we cannot fetch it ({cause}); check the name and the connection"
        ) from None


class LateBar(tqdm):
    """Shown only after two seconds, so that files which are cached already make no noise."""

    opened = ExitStack()  # huggingface_hub leaves its bars open, which would push later ones down the screen

    def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
        options["delay"] = 2
        super().__init__(*args, **options)
        self.opened.callback(self.close)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.format_dict["elapsed"] >= 2:
            super().display(msg, pos)


@cache
def snapshot(name: str, files: tuple[str, ...], revision: str | None = None) -> Path:
    """The cache's folder for an id, with those of the files that exist. Without the Hub, it is what was cached."""
    with the_hub(name) as hub, LateBar.opened:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=LateBar))


class Repository:
    """An id's small files are fetched at once. Its weights wait until they are known to be of use."""

    def __init__(self, name: str) -> None:
        self.name, path = name, Path(name).expanduser()
        self.local = path.exists()
        self.folder = path if self.local else snapshot(name, SMALL_FILES)

    def find(self, file: str, required: bool = True) -> Path | None:
        if not self.local and file not in SMALL_FILES:
            snapshot(self.name, (file,), revision=self.folder.name)  # the same commit as the rest
        if (self.folder / file).is_file():
            return self.folder / file
        if required and file in ("config.json", WHOLE):
            layout = other_layout(self.listing())
            require(not layout, f"{self.name} holds {layout}")
        remedy = "check the name, and that the copy is complete"
        if file == "tokenizer.json":
            remedy = "write it there with transformers' AutoTokenizer and save_pretrained()"
        require(not required, f"{self.name} lacks {file}; {remedy}")
        return None

    def listing(self) -> list[str]:
        if self.local:
            return files_at(self.folder)
        with the_hub(self.name) as hub:
            return hub.list_repo_files(self.name)

    def json(self, file: str, required: bool = True) -> dict[str, Any]:
        path = self.find(file, required)
        try:
            contents = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        require(isinstance(contents, dict), f"{path} does not hold a JSON object")
        return contents


def is_hugging_face(name: object) -> bool:
    """A path that exists wins over an id of the same name. A name in checkpoints/ or exported/ is always a path."""
    path = Path(str(name)).expanduser()
    if path.exists():
        files = files_at(path)
        return "config.json" in files or bool(other_layout(files)) and not {"best.pt", "last.pt"} & set(files)
    suffixes, our_folders = (".pt", ".pth", ".json", ".gguf", ".bin", ".safetensors"), ("checkpoints", "exported")
    looks_like_a_file = path.suffix in suffixes or path.parent.name in our_folders
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name), re.ASCII)) and not looks_like_a_file


@contextmanager
def reading_json(file: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"the {file} of {name} has a missing or malformed entry: {error}") from None
