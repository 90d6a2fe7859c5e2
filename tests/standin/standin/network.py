"""Addresses, listeners and links that carry one JSON message a line."""

import json
import socket
import threading
import time

SIOCGIFADDR = 0x8915


def family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_loopback(host):
    return host.startswith("127.") or host in ("::1", "localhost")


def is_local(host):
    try:
        with socket.socket(family(host)) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True


def interfaces():
    return [name for _, name in socket.if_nameindex()]


def default_address():
    """The default route's address, else the first interface's. It sends nothing to find it."""
    import fcntl

    with open("/proc/net/route") as table:
        routed = [row[0] for row in map(str.split, table) if row[1] == "00000000"]
    with socket.socket() as probe:
        for name in routed + [name for name in interfaces() if name != "lo"]:
            try:
                reply = fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
            except OSError:
                continue
            return socket.inet_ntoa(reply[20:24])
    return "127.0.0.1"


def split_address(text):
    host, _, port = text.rpartition(":")
    if not host or not port.isdigit():
        raise ValueError(f"Invalid address format: {text}")
    return host.strip("[]"), int(port)


def join_address(host, port):
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host, port=0):
    return socket.create_server((host, port), family=family(host), backlog=256)


def listen_everywhere(host, port=0):
    """Listens on all addresses, as Ray and torch do, unless `host` is a loopback address."""
    if is_loopback(host):
        return listen(host, port)
    return listen("::" if ":" in host else "0.0.0.0", port)


class Link:
    def __init__(self, sock):
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(None)
        self.sock = sock
        self.buffer = b""
        self.sending = threading.Lock()

    def send(self, **message):
        """Like ZeroMQ, drops a message to a peer that is gone."""
        try:
            with self.sending:
                self.sock.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            return

    def receive(self, timeout=None):
        """The next message, or None once the peer is gone. Raises TimeoutError."""
        while b"\n" not in self.buffer:
            self.sock.settimeout(None if timeout is None else max(timeout, 0.001))
            try:
                data = self.sock.recv(65536)
            except ConnectionError:
                return None
            if not data:
                return None
            self.buffer += data
        line, _, self.buffer = self.buffer.partition(b"\n")
        try:
            return json.loads(line)
        except ValueError:
            return None

    def close(self):
        self.sock.close()


def connect(address, patience=0):
    """Connects, trying again for `patience` seconds. Raises TimeoutError."""
    host, port = address
    deadline = time.monotonic() + patience
    while True:
        sock = socket.socket(family(host))
        try:
            sock.settimeout(2)
            sock.connect((host, port))
            if sock.getsockname() != sock.getpeername():
                return Link(sock)
        except OSError as error:
            if time.monotonic() >= deadline:
                sock.close()
                raise TimeoutError(f"{join_address(host, port)}: {error}") from None
        sock.close()
        time.sleep(0.01)
