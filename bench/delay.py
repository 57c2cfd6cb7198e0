"""A loopback proxy that puts PostgreSQL a fixed time away."""

import contextlib
import queue
import socket
import threading
import time


def spawn(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def connect(host, port):
    if not host.startswith("/"):
        upstream = socket.create_connection((host, port))
        upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return upstream
    upstream = socket.socket(socket.AF_UNIX)
    upstream.connect(f"{host}/.s.PGSQL.{port}")
    return upstream


def receive(source, in_flight, seconds):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            in_flight.put((time.monotonic() + seconds, data))
    in_flight.put(None)


def deliver(in_flight, sink):
    # Apart from `receive`, so that the delay does not also limit bandwidth. These are threads
    # because an event loop rounds its timers up to a millisecond.
    with contextlib.suppress(OSError):
        for due, data in iter(in_flight.get, None):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def serve(listener, host, port, seconds):
    with contextlib.suppress(OSError):
        while True:
            client, _ = listener.accept()
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upstream = connect(host, port)
            for source, sink in ((client, upstream), (upstream, client)):
                in_flight = queue.SimpleQueue()
                spawn(receive, source, in_flight, seconds)
                spawn(deliver, in_flight, sink)


@contextlib.contextmanager
def proxy(host, port, round_trip_seconds):
    """Yield a port on 127.0.0.1 that leads to the server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spawn(serve, listener, host, port, round_trip_seconds / 2)
        yield listener.getsockname()[1]
