"""Clients that keep the server waiting. The tests count its seconds for it."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from served import PATIENCE
from starlette.requests import ClientDisconnect, Request

from jax_slowfast.serving.transport import (
    STALL_SECONDS,
    STOPPING_SECONDS,
    Connection,
    HttpServer,
    Reply,
    json_response,
    read_body,
    while_connected,
)


def post(path, length=0):
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)


class Scene:
    """One client of a server that answers /short, streams /endless, and thinks about the rest."""

    def __init__(self):
        self.paths, self.left = [], False

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.paths.append(scope["path"])
        try:
            await read_body(request)
            await while_connected(receive, self._answer(scope["path"], Reply(request, send)))
        except ClientDisconnect:
            self.left = True

    async def _answer(self, path, reply):
        if path == "/short":
            return await reply.whole(json_response({}))
        await reply.open_stream()
        while path == "/endless":
            await reply.event("x" * 2**20)
            await asyncio.sleep(0)
        await asyncio.Future()

    @property
    def unsent(self):
        return self.connection.transport.get_write_buffer_size()

    async def send(self, data):
        await asyncio.get_running_loop().sock_sendall(self.client, data)

    async def read_some(self):
        before = self.unsent
        while self.unsent == before:
            await asyncio.get_running_loop().sock_recv(self.client, 2**16)
            await asyncio.sleep(0)

    def lasts(self, seconds):
        for _ in range(seconds):
            self.connection.look()
        return not self.connection.transport.is_closing()


@asynccontextmanager
async def scene():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        server = HttpServer(it := Scene())
        server.config.timeout_keep_alive = PATIENCE
        serving = asyncio.create_task(server.serve([listener]))
        client.connect(listener.getsockname())
        client.setblocking(False)
        await until(lambda: server.server_state.connections)
        it.server, it.client, (it.connection,) = server, client, server.server_state.connections
        yield it
        server.should_exit = True
        await asyncio.wait_for(serving, PATIENCE)


@pytest.fixture
def stopped_clock(monkeypatch):
    def never(self):
        self._timer = asyncio.Future()

    monkeypatch.setattr(Connection, "_look_again", never)


def test_the_server_looks_by_itself(monkeypatch):
    monkeypatch.setattr("jax_slowfast.serving.transport.STALL_SECONDS", 0)

    async def run():
        async with scene() as it:
            await until(it.connection.transport.is_closing)

    asyncio.run(run())


@pytest.mark.parametrize("sent", [b"", b"POST /sh", post("/short") + b"POST /sh"])
def test_a_client_that_sends_no_whole_request_is_closed(stopped_clock, sent):
    async def run():
        async with scene() as it:
            await it.send(sent)
            if b"/short" in sent:
                await until(lambda: it.paths and it.connection.cycle.response_complete)
            assert it.lasts(STALL_SECONDS) and not it.lasts(1)

    asyncio.run(run())


def test_neither_many_requests_nor_a_slow_model_count_against_a_client(stopped_clock):
    async def run():
        async with scene() as it:
            for count, path in enumerate(["/short", "/short", "/slow"], 1):
                await it.send(post(path))
                await until(lambda: len(it.paths) == count and it.connection.cycle.response_started)  # noqa: B023
                assert it.lasts(STALL_SECONDS - 1)
            assert it.lasts(10 * STALL_SECONDS)
            it.connection.shutdown()
            assert it.lasts(10 * STALL_SECONDS)
            it.client.close()

    asyncio.run(run())


def test_a_client_that_stops_reading_is_cut_off_and_its_work_cancelled(stopped_clock):
    async def run():
        async with scene() as it:
            await it.send(post("/endless"))
            await until(lambda: it.unsent)
            for _ in range(3):
                assert it.lasts(STALL_SECONDS)
                await it.read_some()
            assert it.lasts(STALL_SECONDS) and not it.lasts(1)
            await until(lambda: it.left)

    asyncio.run(run())


@pytest.mark.parametrize("request_", [post("/endless"), post("/short", length=100)])
def test_a_trickle_does_not_hold_up_a_shutdown(stopped_clock, request_):
    async def run():
        async with scene() as it:
            await it.send(request_)
            await until(lambda: it.unsent or it.paths == ["/short"])
            it.server.should_exit = True
            await until(lambda: not it.connection.cycle.keep_alive)
            for _ in range(STOPPING_SECONDS - 1):
                assert it.lasts(1)
                await (it.read_some() if it.unsent else it.send(b" "))
            assert not it.lasts(1)

    asyncio.run(run())


def test_a_connection_that_is_accepted_as_the_server_stops_is_closed_too(stopped_clock):
    async def run():
        async with scene() as it:
            await it.send(post("/slow"))
            await until(lambda: it.paths)
            it.server.should_exit = True
            await until(lambda: not it.connection.cycle.keep_alive)
            config, state = it.server.config, it.server.server_state
            late = config.http_protocol_class(config=config, server_state=state, app_state={})
            accepted, client = socket.socketpair()
            with client, it.client:
                await asyncio.get_running_loop().connect_accepted_socket(lambda: late, accepted)
                assert late.transport.is_closing()

    asyncio.run(run())
