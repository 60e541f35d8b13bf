"""Loading of a reduced model's file as an instance of its public class."""

from pathlib import Path

from retrodict.reduction import serialiser
from retrodict.reduction.archive import Functions, open_archive
from retrodict.reduction.base import ReducedModelBase
from retrodict.reduction.joint.model import JointModel
from retrodict.reduction.model import ReducedModel
from retrodict.reduction.unsteady.model import ReducedTrajectory

MODEL_CLASSES: dict[serialiser.FileFormat, type[ReducedModelBase]] = {
    serialiser.STEADY: ReducedModel,
    serialiser.JOINT: JointModel,
    serialiser.TRANSIENT: ReducedTrajectory,
    serialiser.JOINT_TRANSIENT: JointModel,
    serialiser.SHARED: ReducedModel,
    serialiser.JOINT_SHARED: JointModel,
}


def load_model(
    path: Path, user_functions: Functions, built_in_functions: Functions
) -> ReducedModelBase:
    """Return the reduced model at `path`, with its functions taken from the two lists."""
    with open_archive(path, user_functions, built_in_functions) as reader:
        file_format = serialiser.identify_format(reader.header)
        return serialiser.read_model(reader, file_format, MODEL_CLASSES[file_format])
