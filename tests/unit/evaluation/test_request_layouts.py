"""The stored key and the row layout of each request."""

import pytest

from retrodict.evaluation import requests

SIZES = requests.ModelSizes(output_count=3, parameter_count=2, state_size=10, is_steady=True)


@pytest.mark.parametrize(
    ("solve_request", "expected"),
    [
        (requests.OutputRequest(SIZES), ("outputs", 3, 1, 0)),
        (requests.JacobianRequest(SIZES), ("jacobian", 9, 3, 2)),
        (requests.GradientRequest(SIZES), ("gradient", 5, 1, 1)),
        (requests.StateRequest(SIZES), ("state", 13, 1, 0)),
        (requests.StateRequest(SIZES, needs_derivatives=True), ("solution", 39, 3, 2)),
        (requests.StateRequest(SIZES, is_stored=True), ("stored state", 3, 1, 0)),
        (requests.StateRequest(SIZES, True, is_stored=True), ("stored solution", 9, 3, 2)),
        (requests.SnapshotRequest(SIZES), ("snapshot", 33, 1, 2)),
        (requests.SnapshotRequest(SIZES, needs_sketch=True), ("sketch", 51, 1, 11)),
        (requests.TrajectoryRequest(SIZES, snapshot_length=40), ("trajectory", 43, 1, 0)),
        (requests.FinalStateRequest(SIZES), ("end", 13, 1, 0)),
    ],
)
def test_keys_and_layouts_match_stored_checkpoints(solve_request, expected):
    assert expected == (
        solve_request.key,
        solve_request.row_length,
        solve_request.column_count,
        solve_request.linear_solve_count,
    )
