"""What happens in a run. A session applies each event, and a journal keeps it."""

from dataclasses import dataclass
from typing import Any, Literal

from mtid_runtime.core.arrays import Floats

# What the program tells a session. Each is durable before it is acknowledged.
Change = Literal["start", "update", "begin", "done", "avoid", "skip"]
# What a session sees and answers. A kill, a full disk or the size limit may lose these.
Sighting = Literal["row", "gap", "belief", "answer"]


@dataclass(frozen=True, eq=False)
class Event:
    """docs/formats.md gives the `data` and the `features` of each kind."""

    position: int  # its place in the run
    second: int  # how many seconds of the run's stream came before it, with or without a row
    time: float  # Unix time
    kind: Change | Sighting
    data: dict[str, Any]
    features: Floats | None = None
