"""Requests to a UM-Bridge server, and whether a failed one is the model's fault or a lost job.

A load balancer reports both as status 500, often with no cause. So a failure counts as the model's
only if it recurs at the same input while the server answers another request.
"""

import json
import math
import re
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from retrodict.errors import Interrupted, Misconfigured, ModelError
from retrodict.system.waiting import call_interruptibly

RETRY_DELAYS_SECONDS = (0.0, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0)
INFO_RETRY_COUNT = 5  # fewer, since a server that is absent at the start is a mistake
INFO_CONNECT_TIMEOUT_SECONDS = 10.0
KEEPALIVE_IDLE_SECONDS = 60
MAX_TIMEOUT_SECONDS = 2e6  # a socket counts milliseconds in 31 bits
TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
PROTOCOL_ERROR_TYPES = ("InvalidInput", "InvalidOutput", "ModelNotFound", "UnsupportedFeature")
# Of consecutive failures at one input, before they count as the model's while jobs may be lost.
MIN_CONFIRMING_FAILURES, MAX_CONFIRMING_FAILURES = 5, 30
MAX_MISATTRIBUTION_PROBABILITY = 1e-9  # that lost jobs alone cause that many
# What the load balancer says if its connection to a job fails, or if the job returns an error.
_LOST_JOB = re.compile(r"\b(?:GET|POST) \w+ failed with error type")
_RELAYED_ERROR = re.compile(r"Model server returned error of type (\w+), message: (.*)")
# It says these, or nothing, both of a broken job and of an exception in the model.
_AMBIGUOUS_CAUSE = re.compile(r"$|Response JSON could not be parsed|Unable to open file|UNKNOWN")
_NON_JSON_NUMBER = re.compile(rb"(?<=[\[,\s])[+-]?(?:nan|inf|None)(?=[\],\s])")


class Request(NamedTuple):
    endpoint: str
    body: Mapping[str, Any] | None = None

    @property
    def has_input(self) -> bool:
        return self.body is not None and "input" in self.body


class ServerFailure(Exception):
    """A reply with status 500, from the model or from a lost job."""

    def __init__(self, description: str, is_ambiguous: bool) -> None:
        super().__init__(description)
        self.is_ambiguous = is_ambiguous


_RETRIED = (OSError, HTTPException, json.JSONDecodeError, UnicodeDecodeError, ServerFailure)


class Server:
    """The server at `url`. `timeout` is the number of seconds to wait for each reply, or None."""

    def __init__(self, url: str, timeout: float | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must begin with http:// or https://")
        self.url, self._timeout = url, timeout and min(timeout, MAX_TIMEOUT_SECONDS)
        self._address = parts.scheme, parts.hostname, parts.port, parts.path.rstrip("/")
        self._control = Request("Info")  # the latest that succeeded; a solve if any has
        self._has_model_failed = False  # whether a failure has been confirmed as the model's
        self._success_count = 0
        self._lost_count = 0  # of each `ServerFailure` whose request succeeded later

    def send_request(self, request: Request) -> Any:
        """Return the reply. Raise `ModelError` for a failed solve, `Interrupted` for a lost one."""
        delays = RETRY_DELAYS_SECONDS[: INFO_RETRY_COUNT if request.body is None else None]
        failures: list[ServerFailure] = []
        for delay in (*delays, None):
            try:
                reply = self._send_until_confirmed(request, failures)
            except _RETRIED as error:
                cause = str(error) or type(error).__name__
                time.sleep(delay or 0)
            else:
                self._success_count += 1
                self._lost_count += len(failures)
                if request.has_input or not self._control.has_input:
                    self._control = request
                return reply
        location = (
            f" at {request.body['input']!s:.100}" if request.body and request.has_input else ""
        )
        raise Interrupted(
            f"the server {self.url} does not answer {request.endpoint}{location} in "
            f"{len(delays) + 1} attempts ({cause})"
        )

    def _send_until_confirmed(self, request: Request, failures: list[ServerFailure]) -> Any:
        """Repeat `request` while it adds to `failures`, until they are known to be the model's.

        A control request precedes the last repetition, and raises if the server is failing.
        """
        while not failures or len(failures) + 1 < self._count_required_failures(failures[-1]):
            try:
                return self._send_once(request)
            except ServerFailure as failure:
                failures.append(failure)
        with suppress(ModelError):  # a refusal is an answer too
            self._send_once(self._control)
        try:
            return self._send_once(request)
        except ServerFailure as failure:
            if failure.is_ambiguous and not request.has_input:
                raise
            self._has_model_failed = True
            raise ModelError(f"{self.url} answered {failure}") from None

    def _count_required_failures(self, failure: ServerFailure) -> int:
        """Return how often one request must fail before `failure` counts as the model's."""
        if not self._lost_count:
            return 2 + failure.is_ambiguous if self._has_model_failed else MIN_CONFIRMING_FAILURES
        loss_rate = self._lost_count / (self._lost_count + self._success_count)
        count = math.ceil(math.log(MAX_MISATTRIBUTION_PROBABILITY, loss_rate))
        return min(max(count, MIN_CONFIRMING_FAILURES), MAX_CONFIRMING_FAILURES)

    def _send_once(self, request: Request) -> Any:
        """Send `request` on a new connection, and return the decoded reply."""
        scheme, host, port, _ = self._address
        # A busy server may leave even the connection waiting, but Info is never queued.
        timeout = INFO_CONNECT_TIMEOUT_SECONDS if request.body is None else self._timeout
        connection_type = HTTPSConnection if scheme == "https" else HTTPConnection
        connection = connection_type(host, port, timeout=timeout)
        try:
            status, header, content = call_interruptibly(
                partial(self._exchange_messages, connection, request)
            )
        finally:
            with suppress(OSError, AttributeError):  # unblocks any thread that still reads
                connection.sock.shutdown(socket.SHUT_RDWR)
            connection.close()
        return self._parse_reply(request, status, header, content)

    def _exchange_messages(
        self, connection: HTTPConnection, request: Request
    ) -> tuple[int, str, bytes]:
        """Return the reply's status, its header that describes an exception, and its content."""
        connection.connect()
        connection.sock.settimeout(self._timeout)
        _enable_keepalive(connection.sock)
        method, text = ("GET", None) if request.body is None else ("POST", json.dumps(request.body))
        path = f"{self._address[-1]}/{request.endpoint}"
        connection.request(method, path, text, {"Content-Type": "application/json"})
        with connection.getresponse() as reply:
            return reply.status, reply.getheader("EXCEPTION_WHAT", ""), reply.read()

    def _parse_reply(self, request: Request, status: int, header: str, content: bytes) -> Any:
        """Return the decoded `content`, or raise the exception that classifies the reply."""
        if status in TRANSIENT_STATUSES:
            raise HTTPException(f"status {status}")
        kind = message = None
        if status == 200 or re.match(rb'\s*\{\s*"error"', content):
            reply = json.loads(_NON_JSON_NUMBER.sub(b"null", content))
            fields = reply if isinstance(reply, dict) else {}
            if "error" not in fields:
                if request.has_input and not fields.get("output"):
                    raise HTTPException(f"a reply without an output: {reply!s:.80}")
                return reply
            if isinstance(error := fields["error"], dict):
                kind, message = error.get("type"), error.get("message")
        elif relayed := _RELAYED_ERROR.match(header):
            kind, message = relayed.groups()
        if kind in PROTOCOL_ERROR_TYPES:
            # The sizes were checked beforehand, so it is the values that the server refuses.
            is_refused = kind == "InvalidInput" and request.has_input
            error_type = ModelError if is_refused else Misconfigured
            raise error_type(f"{self.url} says {kind}: {message}")
        cause = " ".join((header or content.decode(errors="replace")[:120]).split())
        if status not in (200, 500):
            raise Misconfigured(f"{self.url} answered {status}: {cause}")
        if status == 200 or kind is not None or _LOST_JOB.search(cause):
            raise HTTPException(cause)
        description = f"500: {cause}" + " (the cause is in the server's own log)" * (not header)
        raise ServerFailure(description, bool(_AMBIGUOUS_CAUSE.match(cause)))


def _enable_keepalive(connection: socket.socket) -> None:
    """Keep a firewall from dropping an idle connection, and detect a host that has died."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE"):  # the second is macOS's name
            if hasattr(socket, name):
                option = getattr(socket, name)
                connection.setsockopt(socket.IPPROTO_TCP, option, KEEPALIVE_IDLE_SECONDS)
