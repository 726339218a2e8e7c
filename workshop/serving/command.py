"""The command `python serve.py`: from its flags to a server that listens."""

import ipaddress
import os
import socket
from dataclasses import asdict, replace
from pathlib import Path

from support.cli import Flags

from config import LoadConfig, SampleConfig, ServeConfig, SpecConfig, UserError, require
from support.console import need, note
from workshop.models.loading import default_model
from workshop.runtime.defaults import sampling_for
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.user_code import require_rule
from workshop.terminal.command import note_model

KEY_VARIABLE = "FLASHMINI_API_KEY"


def listen(cfg: ServeConfig) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(cfg.host, cfg.port, type=socket.SOCK_STREAM)[0]
        remedy = f"give --api-key, or set {KEY_VARIABLE}"
        require(cfg.api_key or is_local(address[0]), f"--host {cfg.host} lets other machines in; {remedy}")
        listener = socket.create_server(address, family=family, backlog=1024)
        # Each connection inherits this. Without it, a response's body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except OSError as error:
        raise UserError(f"cannot listen on {cfg.host}:{cfg.port} ({error}); choose another --host or --port") from None


def is_local(address: object) -> bool:
    return ipaddress.ip_address(str(address)).is_loopback


def run_command(generator_class: type[BaseGenerator], doc: str | None, argv: list[str] | None) -> None:
    flags = Flags(doc, ServeConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    cfg = flags.build(ServeConfig)
    cfg = replace(cfg, api_key=cfg.api_key or os.environ.get(KEY_VARIABLE))
    load = flags.build(LoadConfig)
    spec = flags.build(SpecConfig)
    require(spec.prediction is None, "--prediction is for one answer; send it as a request's prediction field")
    sampling_for(flags.given(SampleConfig), {}, is_chat=True)  # to refuse a bad flag before the model is loaded
    require_rule(spec.verify, generator_class.lesson().rules)
    for package in ("fastapi", "uvicorn"):
        need(package, "serve", "the server")
    from workshop.serving.app import Service, serve

    with listen(cfg) as listener:  # first, as a port that is taken should not cost the wait for a model
        name = load.ckpt or default_model()
        generator = generator_class.load(**asdict(replace(load, ckpt=name)))
        public_name = Path(name).name if Path(name).expanduser().exists() else name  # clients need not see our folders
        address, port = listener.getsockname()[:2]
        service = Service(generator, public_name, cfg, flags.given(SampleConfig), spec)
        note_model(name, generator)
        note(f"serving at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        serve(service, listener)
