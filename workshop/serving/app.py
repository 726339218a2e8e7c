"""The routes, and who may use them."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from config import ServeConfig, SpecConfig, UserError, require
from dataio.prompts import parse_template_options
from workshop.runtime.generator import BaseGenerator
from workshop.serving.answers import Answer, ChatAnswer, Json, TextAnswer, role_chunk, usage
from workshop.serving.constraints import answer_grammar
from workshop.serving.memory import DRAFT_ROWS_PER_TOKEN, bytes_per_row, default_memory
from workshop.serving.orders import OrderDesk, Orders
from workshop.serving.protocol import Body, ChatBody, CompletionBody, Message, Refusal, parse
from workshop.serving.worker import Choice, Progress, Worker

MOST_BODY = 2_000_000  # bytes
LARGE_BODY = 50_000
MOST_CONNECTIONS = 1024
LOCAL_NAMES = ("localhost", "127.0.0.1", "[::1]")
NO_RESPONSES = (
    "this server has no Responses API; make the client use /v1/chat/completions: client.chat.completions with OpenAI's "
    "own, use_responses_api=False in LangChain, OpenAIChatModel in pydantic-ai, or openai.chat() in Vercel's AI SDK"
)


class Service:
    def __init__(self, generator: BaseGenerator, name: str, cfg: ServeConfig, flags: Json, spec: SpecConfig) -> None:
        """`flags` are the sampling flags that were given."""
        self.generator = generator
        self.cfg = cfg
        self.speculation = asdict(spec)
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "flashmini"}
        self.card |= dict.fromkeys(("max_model_len", "context_length"), generator.context)  # clients differ
        # Tokenising takes far more memory than its text, so large bodies take turns. Small ones need not wait for them.
        self.small_bodies = ThreadPoolExecutor(1)
        self.large_bodies = ThreadPoolExecutor(1)
        self.compilers = ThreadPoolExecutor(4)  # of grammars, so that a slow one holds no other request up
        self.watchers: set[asyncio.Task[None]] = set()
        self.connections: Sized = ()

        generator.draft_rows_per_token = DRAFT_ROWS_PER_TOKEN
        warm_up = flags | self.speculation | {"max_new_tokens": 2, "min_tokens": 0}
        generator.stream([0], **warm_up).finish()  # loads the drafter, or finds its fault
        memory = cfg.cache_memory * 1e9 if cfg.cache_memory else default_memory(generator.device)
        most_rows = int(memory / bytes_per_row(generator, spec.spec))
        require(most_rows >= 2, "--cache-memory holds no request; raise it")
        self.worker = Worker(generator, cfg.parallel, most_rows)
        self.desk = OrderDesk(generator, flags, parse_template_options(cfg), most_rows)
        if cfg.template_option:
            try:
                self.desk.chat_orders(ChatBody(messages=[Message(role="user", content="Hi")]))
            except Refusal as refusal:
                raise UserError(f"--template-option: {refusal.message.removeprefix('messages: ')}") from None

    async def guard(self, request: Request) -> None:
        if len(self.connections) > MOST_CONNECTIONS:
            raise Refusal(503, f"the server has {MOST_CONNECTIONS:,} connections open; try again later")
        if self.cfg.api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(key.encode("latin-1"), self.cfg.api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
            return
        # A web page can point a name of its own at 127.0.0.1, but its requests then bear that name as their Host.
        host = request.headers.get("host", "").lower()
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if name not in (*LOCAL_NAMES, self.cfg.host.lower()):
            remedy = "behind a proxy or for a container, start it with --api-key and send that key"
            raise Refusal(403, f"without an API key, this server answers only to localhost and 127.0.0.1; {remedy}")

    async def health(self) -> Json:
        """It tells nothing of the model, and a probe has no key, so anyone may ask."""
        if self.worker.closing:
            raise Refusal(503, "the server is shutting down")
        return {"status": "ok"}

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
        return await self.answer(request, CompletionBody, self.desk.completion_orders)

    async def chat_completions(self, request: Request) -> Response:
        return await self.answer(request, ChatBody, self.desk.chat_orders)

    async def answer(self, request: Request, kind: type[Body], orders_of: Callable[..., Orders]) -> Response:
        loop = asyncio.get_running_loop()
        data = await self.read(request)
        lane = self.large_bodies if len(data) > LARGE_BODY else self.small_bodies
        orders = await loop.run_in_executor(lane, lambda: orders_of(parse(kind, data)))
        body = orders.body
        options = self.speculation | orders.options
        if body.is_constrained():
            options["grammar"] = await loop.run_in_executor(
                self.compilers, answer_grammar, body, self.generator.tokenizer
            )

        events: asyncio.Queue[Progress | Refusal] = asyncio.Queue()

        def report(event: Progress | Refusal) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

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
        exchange = Exchange(orders, choices, events, str(self.card["id"]))
        if body.stream:
            return StreamingResponse(exchange.streamed(), media_type="text/event-stream")
        return JSONResponse(await exchange.whole())


class Exchange:
    """One request's response."""

    def __init__(
        self, orders: Orders, choices: list[Choice], events: asyncio.Queue[Progress | Refusal], model: str
    ) -> None:
        self.body = body = orders.body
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
        if isinstance(self.body, ChatBody):
            return ChatAnswer(choice.completion, bool(self.body.tools))
        echo = self.orders.echoes[choice.index // (self.body.n or 1)] if self.orders.echoes else None
        return TextAnswer(choice.completion, echo)

    async def chunks(self) -> AsyncIterator[Json]:
        unfinished = len(self.choices)
        while unfinished:
            event = await self.events.get()
            if isinstance(event, Refusal):
                raise event
            if event.choice.index not in self.answers:
                self.answers[event.choice.index] = self.new_answer(event.choice)
                if self.is_chat and self.body.stream:
                    yield role_chunk(event.choice.index)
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
    if isinstance(error, HTTPException) and request.url.path.startswith("/v1/responses"):
        error = Refusal(404, NO_RESPONSES)
    elif isinstance(error, HTTPException):
        routes = "/health, /v1/models, /v1/chat/completions and /v1/completions"
        error = Refusal(error.status_code, f"{error.detail}; the routes are {routes}")
    refusal = error if isinstance(error, Refusal) else Refusal(500, "the server failed; its log has the cause")
    return JSONResponse(refusal.body, refusal.status, {"Connection": "close"} if refusal.status == 503 else None)


def new_server(service: Service) -> uvicorn.Server:
    guarded = APIRouter(prefix="/v1", dependencies=[Depends(service.guard)])
    guarded.get("/models")(service.models)
    guarded.get("/models/{name:path}")(service.model)
    guarded.post("/completions")(service.completions)
    guarded.post("/chat/completions")(service.chat_completions)
    app = FastAPI(openapi_url=None)
    app.get("/health")(service.health)
    app.include_router(guarded)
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

    server = Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=3))
    service.connections = server.server_state.connections  # uvicorn's own limit would answer in plain text
    return server


def serve(service: Service, listener: socket.socket) -> None:
    try:
        new_server(service).run([listener])
    finally:
        service.worker.close()
