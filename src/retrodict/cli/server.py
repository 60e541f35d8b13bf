"""A saved reduced model behind the UM-Bridge protocol, version 1.0."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import prod
from typing import Any

import numpy as np

from retrodict.errors import InputError
from retrodict.models.products import JacobianProducts
from retrodict.numerics.arrays import Floats, validate_finite
from retrodict.numerics.backend import use_double_precision
from retrodict.reduction.base import ReducedModelBase

BYTES_PER_NUMBER, REQUEST_OVERHEAD_BYTES = 64, 2**16  # of a request
REQUEST_TIMEOUT_SECONDS = 60.0  # for a client to send its request


class ProtocolError(Exception):
    """An error reply. Its arguments are the protocol's error type and a message."""


class ModelService:
    """One input vector, which holds the parameters in the model's order, and one output vector."""

    def __init__(self, model: ReducedModelBase, name: str) -> None:
        self._name, self._lock, self.input_size = name, threading.Lock(), model.layout.size
        with use_double_precision():
            compiled = model.compile_model(model.layout)
            self._products = JacobianProducts(compiled, self.input_size, lambda y: y)
        self.output_size, self._domain = prod(compiled.shape), model.domain

    def handle_request(self, endpoint: str, request: Any) -> dict[str, Any]:
        """Return the reply of `endpoint` to `request`, or raise `ProtocolError`."""
        if endpoint == "Info":
            return {"protocolVersion": 1.0, "models": [self._name]}
        if not isinstance(request, dict):
            raise ProtocolError("InvalidInput", "The request must be a JSON object.")
        if request.get("name") != self._name:
            raise ProtocolError("ModelNotFound", f"The only model here is {self._name!r}.")
        support = {"Evaluate": True, "Gradient": True, "ApplyJacobian": True, "ApplyHessian": False}
        metadata_replies = {
            "ModelInfo": {"support": support},
            "InputSizes": {"inputSizes": [self.input_size]},
            "OutputSizes": {"outputSizes": [self.output_size]},
        }
        if endpoint in metadata_replies:
            return metadata_replies[endpoint]  # type: ignore[return-value]
        if not support.get(endpoint):
            raise ProtocolError("UnsupportedFeature", f"{endpoint[:40]} is not supported.")
        if endpoint != "Evaluate" and (request.get("inWrt"), request.get("outWrt")) != (0, 0):
            raise ProtocolError("InvalidInput", "inWrt and outWrt must be 0.")
        (x,) = _read_array(request, "input", (1, self.input_size))
        if self._domain is not None and (violation := self._domain.describe_violation(x)):
            raise ProtocolError("InvalidInput", violation)
        with self._lock, use_double_precision():
            point = self._products.linearise_model(x)
            if endpoint == "Evaluate":
                return {"output": [_encode_values(point and point.y, self.output_size)]}
            if endpoint == "Gradient":
                weights = _read_array(request, "sens", (self.output_size,))
                return {
                    "output": _encode_values(
                        point and point.apply_adjoint(weights), self.input_size
                    )
                }
            v = _read_array(request, "vec", (self.input_size,))
            return {
                "output": _encode_values(
                    point and point.apply_jacobian and point.apply_jacobian(v), self.output_size
                )
            }


def _read_array(request: dict[str, Any], key: str, shape: tuple[int, ...]) -> Floats:
    """Return `request[key]` as a finite array of `shape`, or raise `ProtocolError`."""
    try:
        array = validate_finite(request.get(key), key)
    except (InputError, OverflowError) as error:
        raise ProtocolError("InvalidInput", str(error)) from None
    if array.shape != shape:
        raise ProtocolError(
            "InvalidInput", f"{key} has shape {array.shape}, but must have {shape}."
        )
    return array.copy()


def _encode_values(values: Any, size: int) -> list[float | None]:
    """Return `values` with None for non-finite entries, as the protocol's C++ server does."""
    return [
        v if np.isfinite(v) else None
        for v in ([np.nan] * size if values is None else values.tolist())
    ]


def create_server(service: ModelService, host: str, port: int) -> ThreadingHTTPServer:
    """Return a server of `service` that is bound to `host` and `port`."""
    max_request_bytes = REQUEST_OVERHEAD_BYTES + BYTES_PER_NUMBER * (
        2 * service.input_size + service.output_size
    )

    class Handler(BaseHTTPRequestHandler):
        timeout = REQUEST_TIMEOUT_SECONDS

        def do_POST(self) -> None:
            """Answer one POST request, or send the error that it causes."""
            try:
                if "Transfer-Encoding" in self.headers:
                    raise ValueError("it must have a Content-Length, and no Transfer-Encoding")
                if (
                    not 0
                    <= (length := int(self.headers.get("Content-Length", 0)))
                    <= max_request_bytes
                ):
                    raise ValueError(f"it may have at most {max_request_bytes} bytes")
                request = json.loads(self.rfile.read(length) or "null")
            except (ValueError, RecursionError) as error:
                return self._send_error("InvalidInput", f"The request cannot be read: {error}.")
            try:
                return self._send_reply(200, service.handle_request(self.path.strip("/"), request))
            except ProtocolError as error:
                return self._send_error(*error.args)

        do_GET = do_POST

        def _send_error(self, kind: str, message: str) -> None:
            """Send status 400, with the error type `kind`."""
            self._send_reply(400, {"error": {"type": kind, "message": message}})

        def _send_reply(self, status: int, content: dict[str, Any]) -> None:
            """Send `content` as JSON."""
            body = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *arguments: Any) -> None:
            """Log nothing, since a sampler makes thousands of requests."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        request_queue_size = socket.SOMAXCONN  # many chains may call at once

    try:
        return Server((host, port), Handler)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
