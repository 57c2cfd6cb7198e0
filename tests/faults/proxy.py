"""A TCP proxy on loopback, between a test's workers and its server, that misbehaves on demand."""

import ctypes
import socket
import struct
import threading
from contextlib import suppress

from psycopg.conninfo import conninfo_to_dict

_SO_ATTACH_FILTER = 26
_DROP_EVERY_PACKET = struct.pack("HBBI", 0x06, 0, 0, 0)  # in BPF, `return 0`


class Trap:
    """Catches the first request that contains all of `words`."""

    def __init__(self, words, action):
        self.words = [word.encode() for word in words]
        self.action = action
        self.sprung, self.released, self.done = (threading.Event() for _ in range(3))

    def wait(self):
        assert self.sprung.wait(30), "the request never came"

    def release(self):
        self.released.set()
        assert self.done.wait(30)


class Proxy:
    def __init__(self, url):
        self._target = conninfo_to_dict(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        port, name = self._listener.getsockname()[1], self._target["dbname"]
        self.url = f"postgresql://postgres@127.0.0.1:{port}/{name}?sslmode=disable"
        self.silent = False
        self._wires = []
        self._traps = []
        _spawn(self._accept)

    def trap(self, action, *words):
        """`action` is the name of one of `_Wire`'s faults."""
        self._traps.append(trap := Trap(words, action))
        return trap

    def silence(self):
        """Sockets stay open, but nothing gets through, not even a close."""
        self.silent = True
        for wire in list(self._wires):
            wire.mute = True

    def drop_packets(self):
        """Open connections go silent, and the kernel stops acknowledging them too. Linux only."""
        program = ctypes.create_string_buffer(_DROP_EVERY_PACKET)
        for wire in list(self._wires):
            wire.mute = True
            with suppress(OSError):
                option = struct.pack("HP", 1, ctypes.addressof(program))
                wire.client.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)

    def heal(self):
        """New connections work. The silent ones stay so, as after a firewall forgot them."""
        self.silent = False

    def close(self):
        for end in [self._listener, *(e for w in self._wires for e in (w.client, w.server))]:
            _hang_up(end)
            end.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                server = socket.socket(socket.AF_UNIX)
                server.connect("{host}/.s.PGSQL.{port}".format(**self._target))
                wire = _Wire(client, server, self._traps)
                self._wires.append(wire)
                wire.mute |= self.silent
                _spawn(wire.carry_requests)
                _spawn(wire.carry_answers)


class _Wire:
    def __init__(self, client, server, traps):
        self.client, self.server, self._traps = client, server, traps
        self.mute = False
        self._answered = threading.Event()
        self._answers_pass = threading.Event()
        self._answers_pass.set()

    def carry_requests(self):
        with suppress(OSError):
            while data := self.client.recv(65536):
                if self.mute:
                    continue
                if trap := self._catch(data):
                    getattr(self, trap.action)(trap, data)
                    trap.done.set()
                else:
                    self.server.sendall(data)
        if not self.mute:
            _hang_up(self.server)

    def carry_answers(self):
        with suppress(OSError):
            while data := self.server.recv(65536):
                if data[-6:-1] == b"Z\0\0\0\5":  # ReadyForQuery
                    self._answered.set()
                self._answers_pass.wait()
                if not self.mute:
                    self.client.sendall(data)
        self._answered.set()
        if not self.mute:
            _hang_up(self.client)

    def _catch(self, data):
        for trap in list(self._traps):
            if all(word in data for word in trap.words):
                with suppress(ValueError):  # another connection sprang it just now
                    self._traps.remove(trap)
                    return trap
        return None

    def _deliver(self, data):
        self._answered.clear()
        with suppress(OSError):
            self.server.sendall(data)
            self._answered.wait()

    # The faults. After each but the last, the server still thinks that its client is there.

    def lose_request(self, trap, data):
        self.mute = True
        _hang_up(self.client)
        trap.sprung.set()

    def lose_answer(self, trap, data):
        self.mute = True
        self._deliver(data)
        self.lose_request(trap, data)

    def deliver_late(self, trap, data):
        self.lose_request(trap, data)
        trap.released.wait()
        self._deliver(data)

    def hold_answer(self, trap, data):
        self._answers_pass.clear()
        self.server.sendall(data)
        trap.sprung.set()
        trap.released.wait()
        self._answers_pass.set()


def _spawn(function):
    threading.Thread(target=function, daemon=True).start()


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
