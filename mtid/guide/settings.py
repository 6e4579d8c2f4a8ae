"""The settings of a guide's fit, `--set guide.*`. This module needs no PyTorch."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from mtid_runtime.core.records import Record


@dataclass(frozen=True)
class GuideConfig(Record):
    landmarks: Annotated[int, Field(ge=8, le=8192)] = 1536
    """The most training observations that a new one is compared with. Many steps make it fewer."""
    components: Annotated[int, Field(ge=1, le=2048)] = 192
    """The most principal components of the features that are kept."""
    ridge: Annotated[float, Field(ge=0.001, le=1000)] = 0.3
    """The penalty of the regression from observations to steps; more gives smoother evidence."""
    shift: Annotated[float, Field(ge=0, le=1)] = 0.3
    """How far into a step its boundaries are shifted for extra examples, as a share of it."""
    folds: Annotated[int, Field(ge=2, le=20)] = 5
    """Groups of videos that are held out in turn, to weigh the evidence and to calibrate."""
