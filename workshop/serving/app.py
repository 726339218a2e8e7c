"""The routes, and who may use them."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from config import ServeConfig, SpecConfig, require
from support.devices import memory_bytes
from workshop.runtime.generator import BaseGenerator
from workshop.serving.answers import Answer, ChatAnswer, Json, TextAnswer, usage
from workshop.serving.orders import Orders, chat_orders, completion_orders
from workshop.serving.protocol import Body, ChatBody, CompletionBody, Refusal, parse
from workshop.serving.worker import Choice, Progress, Worker, bytes_per_token

MOST_BODY = 2_000_000  # bytes
MOST_CONNECTIONS = 1024
MOST_MEMORY = 64e9  # for the caches by default, where the system does not say how much there is
LOCAL_NAMES = ("localhost", "127.0.0.1", "[::1]")


class Service:
    def __init__(
        self, generator: BaseGenerator, name: str, cfg: ServeConfig, flags: Json, spec: SpecConfig, is_local: bool
    ) -> None:
        """`flags` are the sampling flags that were given."""
        self.generator = generator
        self.cfg = cfg
        self.flags = flags
        self.speculation = asdict(spec)
        self.is_local = is_local
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "flashmini"}
        self.reading = ThreadPoolExecutor(1)  # tokenising takes far more memory than its text, so one at a time
        self.watchers: set[asyncio.Task[None]] = set()

        generator.stream([0], max_new_tokens=2, **self.speculation).finish()  # loads the drafter, or finds its fault
        memory = cfg.cache_memory * 1e9 if cfg.cache_memory else min(memory_bytes() / 3, MOST_MEMORY)
        most_rows = int(memory / bytes_per_token(generator, spec.spec))
        require(most_rows >= 2, "--cache-memory holds no request; raise it")
        self.worker = Worker(generator, cfg.parallel, most_rows)

    async def guard(self, request: Request) -> None:
        """A web page can point a name of its own at 127.0.0.1, but its requests then bear that name as their Host."""
        host = request.headers.get("host", "").lower()
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if self.is_local and name not in (*LOCAL_NAMES, self.cfg.host.lower()):
            raise Refusal(403, "this server answers only to localhost and 127.0.0.1")
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.cfg.api_key:
            matches = secrets.compare_digest(key.encode("latin-1"), self.cfg.api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    async def read(self, request: Request) -> bytes:
        """A web page may send other types than JSON to any address without asking, so they are refused."""
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "send the header Content-Type: application/json")
        data = bytearray()
        try:
            async for part in request.stream():
                data += part
                if max(len(data), int(request.headers.get("content-length", 0))) > MOST_BODY:
                    raise Refusal(413, f"the body must be at most {MOST_BODY:,} bytes")
        except ClientDisconnect:
            raise Refusal(400, "the client hung up") from None
        return bytes(data)

    async def models(self) -> Json:
        return {"object": "list", "data": [self.card]}

    async def model(self, name: str) -> Json:
        if name != self.card["id"]:
            raise Refusal(404, f"this server has only the model {self.card['id']}", "model", "model_not_found")
        return self.card

    async def completions(self, request: Request) -> Response:
        return await self.answer(request, CompletionBody, completion_orders)

    async def chat_completions(self, request: Request) -> Response:
        return await self.answer(request, ChatBody, chat_orders)

    async def answer(self, request: Request, kind: type[Body], orders_of: Callable[..., Orders]) -> Response:
        loop = asyncio.get_running_loop()
        body = parse(kind, await self.read(request))
        orders = await loop.run_in_executor(self.reading, orders_of, body, self.generator, self.flags)

        events: asyncio.Queue[Progress | Refusal] = asyncio.Queue()

        def report(event: Progress | Refusal) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        options = orders.options | self.speculation
        choices: list[Choice] = []
        for prompt in orders.prompts:
            for sample in range(body.n or 1):
                choices.append(Choice(len(choices), prompt, sample, options, bool(body.stream), report))
        self.worker.submit(choices)

        async def cancel_at_the_end() -> None:
            """The server says that the client has gone when it hangs up, and also once the response is sent."""
            while (await request.receive())["type"] != "http.disconnect":
                pass
            for choice in choices:
                choice.cancelled = True
            events.put_nowait(Refusal(400, "the client hung up"))

        self.watchers.add(watcher := asyncio.create_task(cancel_at_the_end()))
        watcher.add_done_callback(self.watchers.discard)
        exchange = Exchange(body, orders, choices, events, str(self.card["id"]))
        if body.stream:
            return StreamingResponse(exchange.streamed(), media_type="text/event-stream")
        return JSONResponse(await exchange.whole())


class Exchange:
    """One request's response."""

    def __init__(
        self, body: Body, orders: Orders, choices: list[Choice], events: asyncio.Queue[Progress | Refusal], model: str
    ) -> None:
        self.body = body
        self.orders = orders
        self.choices = choices
        self.events = events
        self.is_chat = isinstance(body, ChatBody)
        self.answers: dict[int, Answer] = {}
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if self.is_chat else "text_completion"
        name = ("chatcmpl-" if self.is_chat else "cmpl-") + secrets.token_hex(12)
        self.head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def new_answer(self, choice: Choice) -> Answer:
        assert choice.completion
        if self.is_chat:
            return ChatAnswer(choice.completion)
        echoed = self.orders.echoed[choice.index // (self.body.n or 1)] if self.orders.echoed else None
        return TextAnswer(choice.completion, echoed)

    async def chunks(self) -> AsyncIterator[Json]:
        unfinished = len(self.choices)
        while unfinished:
            event = await self.events.get()
            if isinstance(event, Refusal):
                raise event
            if event.choice.index not in self.answers:
                self.answers[event.choice.index] = self.new_answer(event.choice)
            unfinished -= event.finished
            yield self.answers[event.choice.index].chunk(event)

    def usage(self) -> Json:
        return usage([self.answers[choice.index].completion for choice in self.choices], self.body.n or 1)

    async def whole(self) -> Json:
        choices = sorted([chunk async for chunk in self.chunks()], key=lambda chunk: chunk["index"])
        return self.head | {"choices": choices, "usage": self.usage()}

    async def streamed(self) -> AsyncIterator[str]:
        def event(data: Json) -> str:
            return f"data: {json.dumps(data)}\n\n"

        with_usage = self.body.stream_options and self.body.stream_options.include_usage
        try:
            async for chunk in self.chunks():
                yield event(self.head | {"choices": [chunk]} | ({"usage": None} if with_usage else {}))
            if with_usage:
                yield event(self.head | {"choices": [], "usage": self.usage()})
        except Refusal as refusal:
            yield event(refusal.body)
        yield "data: [DONE]\n\n"


async def refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            error.status_code, f"{error.detail}; the routes are /v1/models, chat/completions and completions"
        )
    refusal = error if isinstance(error, Refusal) else Refusal(500, "the server failed; its log has the cause")
    return JSONResponse(refusal.body, refusal.status)


def new_server(service: Service) -> uvicorn.Server:
    app = FastAPI(dependencies=[Depends(service.guard)], openapi_url=None)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.post("/v1/completions")(service.completions)
    app.post("/v1/chat/completions")(service.chat_completions)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refused)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: Any = None) -> None:
            """Unfinished requests are told so, and not waited for."""
            service.worker.close()
            await asyncio.to_thread(service.worker.join)
            await super().shutdown(sockets)

        async def startup(self, sockets: Any = None) -> None:
            await super().startup(sockets)
            service.worker.start()

    limits: Json = {"limit_concurrency": MOST_CONNECTIONS, "timeout_graceful_shutdown": 3}
    return Server(uvicorn.Config(app, log_level="warning", lifespan="off", **limits))


def serve(service: Service, listener: socket.socket) -> None:
    try:
        new_server(service).run([listener])
    finally:
        service.worker.close()
