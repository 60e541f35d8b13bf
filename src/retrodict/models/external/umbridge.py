"""A model behind a UM-Bridge server, by version 1.0 of that protocol."""

import json
import re
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from retrodict.errors import (
    InputError,
    Interrupted,
    Misconfigured,
    ModelError,
    format_names,
    format_suggestion,
)
from retrodict.models.blackbox import BlackBox
from retrodict.models.external.transport import Request, Server
from retrodict.models.layout import Layout
from retrodict.models.no_data import NoDataArgument
from retrodict.numerics.arrays import Floats, validate_positive_number


class UMBridge(BlackBox):
    """The model `name` at `url`, with the server's `config`.

    The parameters, in the order of the prior, fill its input vectors one after another, and its
    output vectors together are the predicted data. Those that priors name are left out, unless the
    inputs need them all. Its derivatives are used if it has any.
    `timeout` is the number of seconds after which an unanswered request counts as lost and is
    sent again; by default there is no limit. `no_data` is as for `BlackBox`.
    """

    def __init__(
        self,
        url: str,
        name: str = "forward",
        config: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        no_data: NoDataArgument = "auto",
    ) -> None:
        if not isinstance(config or {}, Mapping):
            raise InputError(f"config must be a dict, such as {{'level': 2}}, not {config!r:.80}.")
        timeout = None if timeout is None else validate_positive_number(timeout, "timeout")
        self._client = client = _Client(url, name, dict(config or {}), timeout)
        try:
            client.fetch_metadata()
        except Interrupted as error:
            raise InputError(f"Cannot begin, because {error}. Is it running?") from None
        except (ModelError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, Misconfigured):
                raise
            raise InputError(f"{url} does not answer as a UM-Bridge server does: {error}") from None
        if client.output_sizes == [1] and re.search("posterior|likelihood", name, re.IGNORECASE):
            raise InputError(
                f"The model {name!r} at {url} returns one number, a log-density. retrodict needs "
                "the predicted data, and adds the prior and the noise itself: name the server's "
                f"forward model, if it has one. It offers {format_names(client.models)}."
            )
        adjoint = client.apply_adjoint if client.support.get("Gradient") else None
        jacobian = client.compute_jacobian if client.support.get("ApplyJacobian") else None
        super().__init__(
            client, adjoint=adjoint, jacobian=None if adjoint else jacobian, no_data=no_data
        )

    def select_arguments(self, layout: Layout) -> tuple[str, ...]:
        """Return all the parameters if they fill the server's inputs, else the non-auxiliary."""
        shapes = layout.argument_shapes
        takes_all = sum(map(prod, shapes.values())) == sum(self._client.input_sizes)
        return layout.select_arguments(shapes if takes_all else ())

    def check_parameters(self, layout: Layout) -> None:
        client, names = self._client, self.select_arguments(layout)
        size = sum(prod(layout.argument_shapes[name]) for name in names)
        if size != sum(client.input_sizes):
            raise InputError(
                f"The server's model takes inputs of sizes {client.input_sizes}, but the "
                f"parameters have {size} values."
            )
        client.parameter_order = list(names)

    def check_data(self, shape: tuple[int, ...]) -> None:
        if (output_count := sum(self._client.output_sizes)) != (size := prod(shape)):
            is_scalar = output_count == 1
            hint = " One number is usually a log-posterior, which cannot be used." * is_scalar
            raise InputError(
                f"The server's model returns {output_count} values, for {size} data.{hint}"
            )


class _Client:
    """The model's function and derivatives, as requests to the server."""

    def __init__(self, url: str, name: str, config: dict[str, Any], timeout: float | None) -> None:
        try:
            self._server = Server(url, timeout)
            self.fingerprint = json.dumps([name, config], default=_convert_to_json)
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot use the server {url!r}: {error}.") from None
        self._name, self._config = name, json.loads(self.fingerprint)[1]
        self.parameter_order: list[str] = []

    def fetch_metadata(self) -> None:
        """Store the server's model names, and this model's features and vector sizes."""
        server, name = self._server, self._name
        info = server.send_request(Request("Info"))
        self.models = list(info["models"])
        if info["protocolVersion"] != 1:
            raise Misconfigured(
                f"{server.url} speaks UM-Bridge {info['protocolVersion']}, not 1.0."
            )
        if name not in self.models:
            raise Misconfigured(
                f"{server.url} has no model {name!r}, only {format_names(self.models)}."
                + format_suggestion(name, self.models)
            )
        self.support = dict(server.send_request(Request("ModelInfo", {"name": name}))["support"])
        if not self.support.get("Evaluate"):
            raise Misconfigured(f"The model {name!r} at {server.url} does not offer Evaluate.")
        self.input_sizes = [int(n) for n in self._call_endpoint("InputSizes")["inputSizes"]]
        self.output_sizes = [int(n) for n in self._call_endpoint("OutputSizes")["outputSizes"]]

    def _call_endpoint(self, endpoint: str, **fields: Any) -> Any:
        """Return the reply of `endpoint` to a request with `fields`."""
        body = {"name": self._name, "config": self._config, **fields}
        return self._server.send_request(Request(endpoint, body))

    def _build_input_vectors(self, parameters: Mapping[str, Any]) -> list[list[float]]:
        """Return the values of `parameters`, split into the server's input vectors."""
        names = self.parameter_order if set(self.parameter_order) == set(parameters) else parameters
        values = np.concatenate([np.ravel(parameters[name]) for name in names])
        return _split_vector(values, self.input_sizes)

    def __call__(self, /, **parameters: Any) -> Floats:
        reply = self._call_endpoint("Evaluate", input=self._build_input_vectors(parameters))
        return np.concatenate([np.array(vector, float) for vector in reply["output"]])

    def _request_derivative(
        self, endpoint: str, input_index: int, output_index: int, **fields: Any
    ) -> Floats:
        """Return a derivative, or NaN if it fails, so that finite differences replace it."""
        try:
            reply = self._call_endpoint(endpoint, inWrt=input_index, outWrt=output_index, **fields)
        except ModelError:
            input_size, output_size = self.input_sizes[input_index], self.output_sizes[output_index]
            return np.full(input_size if endpoint == "Gradient" else output_size, np.nan)
        return np.array(reply["output"], float)

    def apply_adjoint(self, weights: Floats, /, **parameters: Any) -> Floats:
        """Return the product of the transposed Jacobian at `parameters` with `weights`."""
        inputs = self._build_input_vectors(parameters)
        weight_vectors = _split_vector(np.ravel(weights), self.output_sizes)
        return np.concatenate(
            [
                np.sum(
                    [
                        self._request_derivative("Gradient", i, k, input=inputs, sens=w)
                        for k, w in enumerate(weight_vectors)
                    ],
                    axis=0,
                )
                for i in range(len(inputs))
            ]
        )

    def compute_jacobian(self, /, **parameters: Any) -> Floats:
        """Return the Jacobian at `parameters`, shape (outputs, inputs)."""
        inputs = self._build_input_vectors(parameters)
        output_indices = range(len(self.output_sizes))
        columns = [
            np.concatenate(
                [
                    self._request_derivative("ApplyJacobian", i, k, input=inputs, vec=v)
                    for k in output_indices
                ]
            )
            for i, size in enumerate(self.input_sizes)
            for v in np.eye(size).tolist()
        ]
        return np.column_stack(columns)


def _convert_to_json(value: Any) -> Any:
    """Return a NumPy `value` as lists and numbers, or raise `TypeError`."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"its config holds {value!r:.80}, which JSON cannot")
    return value.tolist()


def _split_vector(values: Floats, sizes: list[int]) -> list[list[float]]:
    """Return `values` as consecutive lists of the given `sizes`."""
    return [vector.tolist() for vector in np.split(values.astype(float), np.cumsum(sizes)[:-1])]
