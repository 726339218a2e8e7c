"""A real server on a free port of this machine, with OpenAI's own client."""

import copy
import http.client
import json
import threading
import time
from contextlib import contextmanager
from urllib.parse import urljoin

import pytest

from config import ServeConfig, SpecConfig
from dataio.chat_template import CHAT_TEMPLATE
from workshop.serving.command import listen

from helpers.common import ODD, byte_tokenizer, generator_for, random_model

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from workshop.serving.app import Service, new_server

HI = [{"role": "user", "content": "Hi"}]


def chat_tokenizer(template=CHAT_TEMPLATE):
    tokenizer = copy.copy(byte_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


class Running:
    def __init__(self, service, port):
        self.service, self.generator, self.worker, self.port = service, service.generator, service.worker, port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0, timeout=60)

    def send(self, body, route="completions", method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, urljoin("/v1/", route), data, {"Content-Type": "application/json"} | headers)
        return connection

    def raw(self, *arguments, **headers):
        response = self.send(*arguments, **headers).getresponse()
        return response.status, response.read().decode()

    def complete(self, **options):
        return self.client.completions.create(**{"model": "m", "prompt": "abc"} | options)

    def chat(self, **options):
        return self.client.chat.completions.create(**{"model": "m", "messages": HI, "max_tokens": 8} | options)

    def solo(self, prompt="abc", sample=0, **options):
        return self.generator.stream(prompt, sample, **{"max_new_tokens": 16} | options).finish()


@contextmanager
def serving(generator=None, flags=None, spec=None, **options):
    model = random_model(ODD, vocab_size=257, max_seq_len=options.pop("context", 200))
    generator = generator or generator_for(model, chat_tokenizer())
    service = Service(generator, "tiny", ServeConfig(**options), flags or {}, spec or SpecConfig())
    server = new_server(service)
    with listen(ServeConfig(port=0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Running(service, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
