"""The process: HTTP on a thread of its own, and the engine on the main one."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence

from jax_slowfast.errors import InputError
from jax_slowfast.io.terminal import notice
from jax_slowfast.serving.app import build_app
from jax_slowfast.serving.dispatcher import Dispatcher
from jax_slowfast.serving.model import ServedModel
from jax_slowfast.serving.service import Service
from jax_slowfast.serving.transport import HttpServer

SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


def serve(
    load: Callable[[], ServedModel],
    *,
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    origins: Sequence[str],
) -> None:
    """Answers 503 while `load` runs, and then serves until a signal."""
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        on_loopback = ipaddress.ip_address(address).is_loopback
        if not (on_loopback or api_key):
            notice(f"warning: anyone who can reach {url} can use the model: set --api-key")
        if "*" in origins and not api_key:
            notice("warning: any web site that you visit can use the model: set --api-key")
        service, loop = Service(max_queue), asyncio.new_event_loop()
        server = HttpServer(build_app(service, api_key, on_loopback, origins))
        thread = threading.Thread(
            target=loop.run_until_complete, args=[server.serve([listener])], daemon=True
        )
        thread.start()
        notice(f"note: listening on {url}, and loading the model")
        try:
            model = load()
            _tune_the_interpreter()
            _stop_on_a_signal(server)
            service.start(dispatcher := Dispatcher(model, loop))
            notice(f"note: ready at {url}: {_summary(model)}")
            dispatcher.run(thread)
        finally:
            server.should_exit = server.force_exit = True
            thread.join(timeout=5)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on --host {host} --port {port}: {cause}") from None
    # Connections inherit it. Without it, a reply's body may wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _tune_the_interpreter() -> None:
    # The device idles while the engine waits for the interpreter's lock, by default 5 ms at a time.
    sys.setswitchinterval(0.0005)
    # Commands collect garbage rarely, but a refusal's traceback holds its body until then.
    # Freezing what loading made keeps each collection short.
    gc.collect()
    gc.freeze()
    gc.set_threshold(700)


def _stop_on_a_signal(server: HttpServer) -> None:
    """The first lets the requests in flight finish, and a second ends the process at once."""

    def stop(*_: object) -> None:
        server.should_exit = True
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        log.info("stopping once the requests in flight are answered")

    for number in SIGNALS:
        signal.signal(number, stop)


def _summary(model: ServedModel) -> str:
    presets = ", ".join(f"{name} (batch {slots})" for name, slots in model.slots.items())
    return f"{model.name}, with prompts of up to {model.prompt_limit} tokens, as {presets}"
