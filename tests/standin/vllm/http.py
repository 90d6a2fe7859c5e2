"""A small HTTP/1.1 server, one thread a connection, on TCP, TLS or a Unix socket."""

import json
import os
import select
import socket
import urllib.parse

from standin.process import in_thread

from standin import network
from vllm import logger
from vllm.logger import Failure

REASONS = {
    200: "OK",
    400: "Bad Request",
    401: "Unauthorized",
    404: "Not Found",
    405: "Method Not Allowed",
    500: "Internal Server Error",
    503: "Service Unavailable",
}


def bind(args, share_port):
    """Binds without listening, so that connections are refused while the model loads."""
    if args["uds"]:
        sock, address = socket.socket(socket.AF_UNIX), args["uds"]
    else:
        address = (args["host"] or "", args["port"])
        sock = socket.socket(network.family(address[0]))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, share_port)
    try:
        sock.bind(address)
    except OSError as error:
        raise Failure(f"OSError: {error}") from None
    return sock


def tls_context(args):
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(args["ssl_certfile"], args["ssl_keyfile"])
    context.verify_mode = ssl.VerifyMode(args["ssl_cert_reqs"] or 0)
    if args["ssl_ca_certs"]:
        context.load_verify_locations(args["ssl_ca_certs"])
    return context


class Exchange:
    """One request and its answer."""

    def __init__(self, sock, reader, request_line):
        self.sock = sock
        self.method, self.target, self.version = request_line.decode("latin-1").split()
        self.path, _, query = self.target.partition("?")
        self.query = urllib.parse.parse_qs(query)
        self.status = None
        self.headers = {}
        while line := reader.readline().strip():
            name, _, value = line.decode("latin-1").partition(":")
            self.headers[name.lower()] = value.strip()
        closing = self.headers.get("connection", "").lower() == "close"
        self.keep_alive = self.version == "HTTP/1.1" and not closing
        if self.headers.get("expect", "").lower() == "100-continue":
            sock.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.body = self.read_body(reader)

    def parameter(self, name, default):
        return self.query.get(name, [default])[-1]

    def read_body(self, reader):
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return reader.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(reader.readline().partition(b";")[0], 16):
            chunks.append(reader.read(size))
            reader.readline()
        while reader.readline().strip():
            pass
        return b"".join(chunks)

    def head(self, status, content_type, framing):
        self.status = status
        lines = [f"HTTP/1.1 {status} {REASONS[status]}", "server: uvicorn", framing]
        lines.append(f"content-type: {content_type}")
        if not self.keep_alive:
            lines.append("connection: close")
        return ("\r\n".join(lines) + "\r\n\r\n").encode()

    def reply(self, content="", status=200):
        """Sends a string as plain text, and anything else as JSON."""
        text = isinstance(content, str)
        body = (content if text else json.dumps(content, separators=(",", ":"))).encode()
        content_type = "text/plain; charset=utf-8" if text else "application/json"
        head = self.head(status, content_type, f"content-length: {len(body)}")
        self.sock.sendall(head if self.method == "HEAD" else head + body)

    def stream(self, events):
        content_type = "text/event-stream; charset=utf-8"
        self.sock.sendall(self.head(200, content_type, "transfer-encoding: chunked"))
        for event in events:
            text = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
            data = f"data: {text}\n\n".encode()
            self.sock.sendall(b"%x\r\n%s\r\n" % (len(data), data))
        self.sock.sendall(b"0\r\n\r\n")

    def wait(self, seconds):
        """Waits, and raises as soon as the client hangs up."""
        poller = select.poll()
        poller.register(self.sock, select.POLLRDHUP)
        if poller.poll(seconds * 1000):
            raise ConnectionAbortedError


class Server:
    def __init__(self, args, sock, handle):
        self.sock = sock
        self.handle = handle
        self.tls = tls_context(args) if args["ssl_certfile"] else None
        self.access_log = not args["disable_uvicorn_access_log"]
        self.idle_seconds = float(os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5"))
        address = network.join_address(args["host"] or "0.0.0.0", args["port"])
        scheme = "https" if self.tls else "http"
        self.url = f"unix:{args['uds']}" if args["uds"] else f"{scheme}://{address}"

    def start(self):
        try:
            self.sock.listen(2048)
        except OSError as error:
            raise Failure(f"OSError: {error}") from None
        in_thread(self.accept)

    def close(self):
        try:
            self.sock.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

    def accept(self):
        while True:
            try:
                sock, peer = self.sock.accept()
            except OSError:
                return
            in_thread(self.converse, sock, peer)

    def converse(self, sock, peer):
        try:
            if peer:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                sock = self.tls.wrap_socket(sock, server_side=True)
            with sock.makefile("rb") as reader:
                while self.answer(sock, reader, f"{peer[0]}:{peer[1]}" if peer else ""):
                    sock.settimeout(self.idle_seconds)
        except OSError:
            return
        finally:
            sock.close()

    def answer(self, sock, reader, client):
        if not (line := reader.readline()):
            return False
        sock.settimeout(None)
        try:
            exchange = Exchange(sock, reader, line)
        except ValueError:
            sock.sendall(b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\n\r\n")
            return False
        self.handle(exchange)
        if self.access_log:
            request = f"{exchange.method} {exchange.target} {exchange.version}"
            outcome = f"{exchange.status} {REASONS[exchange.status]}"
            logger.plain(f'INFO:     {client} - "{request}" {outcome}', fd=1)
        return exchange.keep_alive
