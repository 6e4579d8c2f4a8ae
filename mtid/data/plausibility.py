"""Notice features that can be read but do not fit their labels, and name the likely cause."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from mtid_runtime.core.arrays import Array
from mtid_runtime.errors import MtidWarning

_FRAME_RATES = (10, 12, 15, 20, 24, 25, 30, 50, 60, 120)
_ROW_RATES = (0.25, 0.5, 1, 2, 3, 4, 5, 6, 7.5, 8, *_FRAME_RATES)
# In a usual video, the last step ends at this share of its length.
_LEAST_COVERAGE, _MOST_COVERAGE = 0.6, 1.1
_OVERSHOOT_SECONDS = 3


class TransposedWarning(MtidWarning):
    """Features that look like width × time."""


@dataclass(frozen=True)
class _Video:
    name: str
    rows: int
    width: int
    end: float
    roughness: float


class FeatureFit:
    """Compares the shape of each video's features with the time at which its steps end."""

    def __init__(self, fps: float) -> None:
        self._fps = fps
        self._videos: dict[str, _Video] = {}

    def add(self, video: str, rows: Array, end: float) -> None:
        if end > 0:
            self._videos[video] = _Video(video, len(rows), rows.shape[1], end, _roughness(rows))

    def doubts(self) -> list[MtidWarning]:
        videos = list(self._videos.values())
        if not videos:
            return []
        doubt = self._transposed(videos) or self._wrong_rate(videos) or self._overshot(videos)
        return [doubt] if doubt else []

    def _transposed(self, videos: list[_Video]) -> MtidWarning | None:
        widths = Counter(video.width for video in videos)
        if len({video.rows for video in videos}) == 1:
            odd = videos if self._time_runs_across(videos, len(widths)) else []
        else:
            usual = widths.most_common(1)[0][0]
            odd = [video for video in videos if video.width != usual and video.rows == usual]
            if not odd and len(videos) == 2 and videos[0].rows == videos[1].width != usual:
                odd = videos[:1]
        if not odd:
            return None
        return TransposedWarning(
            f"The features look transposed, as width × time ({_some(odd)}, of shape "
            f"{odd[0].rows} × {odd[0].width}). Save them as time × width, or give MS-TCN folders "
            "to `mtid convert`."
        )

    def _time_runs_across(self, videos: list[_Video], widths: int) -> bool:
        down = np.median([video.end * self._fps / video.rows for video in videos])
        across = np.median([video.end * self._fps / video.width for video in videos])
        roughness = np.median([video.roughness for video in videos])
        if widths > 2:
            return True
        if roughness < 0.8 or across > _MOST_COVERAGE:
            return bool(widths > 1 and roughness > 1.25)
        fits_only_across = across >= _LEAST_COVERAGE and not 0.75 <= down <= _MOST_COVERAGE
        return bool(fits_only_across or (across > 0.25 and (roughness > 1.25 or widths > 1)))

    def _wrong_rate(self, videos: list[_Video]) -> MtidWarning | None:
        shares = [video.end * self._fps / video.rows for video in videos]
        # Labels may stop early, so the videos that they cover best say the most.
        share = float(np.quantile(shares, 0.75))
        if share >= _LEAST_COVERAGE and np.median(shares) <= _MOST_COVERAGE:
            return None
        example = min(zip(shares, videos, strict=True), key=lambda pair: abs(pair[0] - share))[1]
        if share > 1 and not self._overshoots(example):
            return None
        problem = "end long after" if share > 1 else "cover little of"
        causes = ", or ".join(self._causes(share))
        return MtidWarning(
            f"Steps {problem} most videos ({self._times(example)}). Probably {causes}. Times must "
            "be in seconds, and fps in dataset.json gives the rows a second; `mtid convert` takes "
            "--unit, --fps and --feature-fps."
        )

    def _causes(self, share: float) -> list[str]:
        """What would make steps end at this share of the features' length."""
        if 300 <= share <= 1000 * _MOST_COVERAGE:
            return ["the times are in milliseconds"]
        causes = []
        if share > 1 and (frames := _nearest(share, (*_FRAME_RATES, self._fps))):
            causes.append(f"the times are in frames, about {frames:g} a second")
        rate = _nearest(self._fps / share, _ROW_RATES) or float(f"{self._fps / share:.2g}")
        if rate >= 0.5 or not causes:
            causes.append(f"the features have about {rate:g} rows a second, not {self._fps:g}")
        if _nearest(share, (60,)):
            causes.append("a spreadsheet took minutes and seconds for hours and minutes")
        if _nearest(1 / share, (60,)):
            causes.append("the times are in minutes")
        return causes

    def _overshot(self, videos: list[_Video]) -> MtidWarning | None:
        if not (odd := [video for video in videos if self._overshoots(video)]):
            return None
        return MtidWarning(
            f"Steps end long after their features in {len(odd)} of {len(videos)} videos "
            f"({self._times(odd[0])}). Check their times, and that the features are complete."
        )

    def _overshoots(self, video: _Video) -> bool:
        seconds = video.rows / self._fps
        return video.end > max(seconds + _OVERSHOOT_SECONDS, seconds * _MOST_COVERAGE)

    def _times(self, video: _Video) -> str:
        seconds = video.rows / self._fps
        return f"{video.name}: steps end at {video.end:g} s, features at {seconds:.0f} s"


def _roughness(rows: Array) -> float:
    """How much more neighbours differ down a column than along a row. Video's is well below 1."""
    corner = np.asarray(rows[:128, :128], np.float64)
    if min(corner.shape) < 8:
        return 1.0
    with np.errstate(all="ignore"):
        ratio = np.abs(np.diff(corner, axis=0)).mean() / np.abs(np.diff(corner, axis=1)).mean()
    return float(ratio) if 0 < ratio < np.inf else 1.0


def _nearest(value: float, usual: tuple[float, ...]) -> float | None:
    best = min(usual, key=lambda candidate: abs(np.log(value / candidate)))
    return best if 0.75 < value / best < 1.34 else None


def _some(videos: list[_Video]) -> str:
    return videos[0].name if len(videos) == 1 else f"{len(videos)} videos, such as {videos[0].name}"
