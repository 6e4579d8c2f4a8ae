"""Notice features that can be read but do not fit their labels, and name the likely cause."""

from collections import Counter
from dataclasses import dataclass
from typing import get_args

import numpy as np

from mtid.data.catalog import Step, UnusableVideo
from mtid.labels.reader import Split
from mtid_runtime.core.arrays import Array

_FRAME_RATES = (10, 12, 15, 20, 24, 25, 30, 50, 60, 120)
_ROW_RATES = (0.25, 0.5, 1, 2, 3, 4, 5, 6, 7.5, 8, *_FRAME_RATES)
# In a usual video, the last step ends at this share of its length.
_LEAST_COVERAGE, _MOST_COVERAGE = 0.6, 1.1
_OVERSHOOT_SECONDS = 3
_BRIEF_SECONDS = 5  # for the longest step of a video, where the times may be minutes
_LEAST_OF_A_GROUP, _LEAST_FOR_A_SHARE = 3, 5  # videos
_MANY = 15  # videos
_SAME_RATE = 0.06  # the most by which the coverage of videos at one rate differs
_MOST_CUT = 0.25  # of the videos, whose features end before their steps


@dataclass(frozen=True)
class _Video:
    name: str
    split: Split | None
    rows: int
    width: int
    end: float
    longest_step: float
    roughness: float


class FeatureFit:
    """Compares the shape of each video's features with the times of its steps.

    Labels that stop early are a sign of a wrong rate, unless the dataset says that it is
    `partly_labelled`, or the features were `extracted` by us, so that their rate is beyond doubt.
    """

    def __init__(self, fps: float, partly_labelled: bool, extracted: bool) -> None:
        self._fps, self._partly_labelled = fps, partly_labelled
        self._may_stop_early = partly_labelled or extracted
        self._videos: dict[str, _Video] = {}

    def add(self, video: str, split: Split | None, rows: Array, steps: list[Step]) -> None:
        """Raise UnusableVideo for steps that end long after the rows. They still count here."""
        end, longest = max(step.end for step in steps), max(s.end - s.start for s in steps)
        if end > 0:
            shape = len(rows), rows.shape[1]
            self._videos[video] = own = _Video(video, split, *shape, end, longest, _roughness(rows))
            if self._overshoots(own):
                seconds = len(rows) / self._fps
                raise UnusableVideo(f"features end at {seconds:.0f} s, but steps at {end:g} s")

    def mismatch(self) -> str | None:
        """What shows that the videos read so far do not belong with their labels."""
        if not (videos := list(self._videos.values())):
            return None
        splits = [[video for video in videos if video.split == split] for split in get_args(Split)]
        parts = [part for part in splits if len(part) >= _LEAST_OF_A_GROUP]
        found = self._transposed(videos), self._wrong_rate(videos), self._two_rates(videos)
        return next(filter(None, (*found, *map(self._wrong_rate, parts), self._cut(videos))), None)

    def _transposed(self, videos: list[_Video]) -> str | None:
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
        return (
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
        fits_only_across &= not self._may_stop_early
        return bool(fits_only_across or (across > 0.25 and (roughness > 1.25 or widths > 1)))

    def _wrong_rate(self, videos: list[_Video]) -> str | None:
        shares = np.array([video.end * self._fps / video.rows for video in videos])
        # Labels may stop early, so the videos that they cover best say the most.
        share = float(np.quantile(shares, 0.75))
        example, way_out = videos[np.abs(shares - share).argmin()], ""
        if np.median(shares) > _MOST_COVERAGE and self._overshoots(example):
            problem = "end long after most videos"
        elif share < 2 / 60 and 0 < np.median([v.longest_step for v in videos]) < _BRIEF_SECONDS:
            problem = "cover little of most videos, and are very brief"
        elif not self._stop_too_early(videos, share):
            return None
        else:
            problem = (
                "cover little of most videos"
                if share < _LEAST_COVERAGE
                else f"stop at {share:.0%} of each video, whatever its length"
            )
            way_out = self._way_out()
        if len(videos) < len(self._videos):
            problem += f" in the {example.split} split"
        return (
            f"Steps {problem} ({self._times(example)}). Probably "
            f"{', or '.join(self._causes(share))}. Times must be in seconds, and fps in "
            "dataset.json gives the rows a second; `mtid convert` takes --unit, --fps and "
            f"--feature-fps.{way_out}"
        )

    def _two_rates(self, videos: list[_Video]) -> str | None:
        """Labels that really stop early do so anywhere, and not all at a half or a third."""
        shares = np.array([video.end * self._fps / video.rows for video in videos])
        early = shares < _LEAST_COVERAGE
        if self._may_stop_early or early.all() or not early.any():
            return None
        ratios = np.median(shares[~early]) / shares
        times = round(2 * float(np.median(ratios[early]))) / 2
        odd = [videos[i] for i in np.flatnonzero(early & (abs(ratios / times - 1) < _SAME_RATE))]
        if times < 2 or len(odd) < max(_LEAST_OF_A_GROUP, early.sum() * 2 / 3):
            return None
        return (
            f"The features of {len(odd)} of the {len(videos)} videos seem to have {times:g} times "
            f"the rows a second of the others ({self._times(odd[0])}). Give all videos one rate."
            + self._way_out()
        )

    def _cut(self, videos: list[_Video]) -> str | None:
        """A few such videos are skipped. With many, the others probably fit only by chance."""
        odd = [video for video in videos if self._overshoots(video)]
        if len(odd) < max(_LEAST_OF_A_GROUP, _MOST_CUT * len(videos)):
            return None
        return (
            f"Steps end long after their features in {len(odd)} of {len(videos)} videos "
            f"({self._times(odd[0])}). Check that each file has its own video's name, is complete "
            "and has the rate of the others, or remove those videos' steps."
        )

    def _way_out(self) -> str:
        return (
            " If the labels really stop so early, say so in dataset.json, beside features/: "
            f'{{"fps": {self._fps:g}, "partly_labelled": true}}'
        )

    def _stop_too_early(self, videos: list[_Video], share: float) -> bool:
        if self._may_stop_early:  # at a rate that is certain, the unit may still be minutes
            return not self._partly_labelled and share < _MOST_COVERAGE / 60
        if not _LEAST_COVERAGE <= share < 1 / _MOST_COVERAGE:
            return share < _LEAST_COVERAGE
        # Where some recordings run on for long, the better covered half still shows the share.
        best = sorted(videos, key=lambda video: video.end / video.rows)[len(videos) // 2 :]
        return self._keep_a_share(videos) or (len(best) >= _MANY and self._keep_a_share(best))

    def _keep_a_share(self, videos: list[_Video]) -> bool:
        """Whether what follows the last step is in proportion to the video, as at 25 for 30."""
        lengths = np.array([video.rows / self._fps for video in videos])
        tails = lengths - [video.end for video in videos]
        share = np.median(tails / lengths)
        usual, proportional = np.median(tails), share * lengths
        off_usual, off_share = (np.abs(tails - guess).mean() for guess in (usual, proportional))
        is_clear = len(videos) >= _LEAST_FOR_A_SHARE and off_usual > max(1, 4 * off_share)
        return bool(is_clear and share > 1 - 1 / _MOST_COVERAGE)

    def _causes(self, share: float) -> list[str]:
        """What would make steps end at this share of the features' length."""
        if 300 <= share <= 1000 * _MOST_COVERAGE:
            return ["the times are in milliseconds"]
        causes = []
        if share > 1 and (frames := _nearest(share, (*_FRAME_RATES, self._fps))):
            causes.append(f"the times are in frames, about {frames:g} a second")
        rate = _nearest(self._fps / share, _ROW_RATES)
        rate = (rate != self._fps and rate) or float(f"{self._fps / share:.2g}")
        if rate >= 0.5 or not causes:
            causes.append(f"the features have about {rate:g} rows a second, not {self._fps:g}")
        if _nearest(share, (60,)):
            causes.append("a spreadsheet took minutes and seconds for hours and minutes")
        if _nearest(1 / share, (60,)):
            causes.append("the times are in minutes")
        return causes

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
