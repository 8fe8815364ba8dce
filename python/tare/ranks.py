"""The processes that mpirun started."""

import os
from pathlib import Path

from tare import _native


def _variable(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def launched() -> int:
    """How many there are: 1 without mpirun."""
    return _variable("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") or 1


def open_mpi() -> _native.Transport:
    """Call it before CUDA is first used: it leaves each of a machine's ranks one of its GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    gpus = [str(index) for index in range(count)] if visible is None else visible.split(",")
    place = _variable("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
    if len(gpus) > 1 and place is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[place % len(gpus)]
    return _native.open_mpi()
