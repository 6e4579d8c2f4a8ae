"""A latency report as one self-contained HTML page."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from mtid import pages
from mtid_bench.latency.results import LatencyReport
from mtid_runtime.core.text import printable


def check_page_output(path: Path) -> None:
    pages.check_page_output(path, "mtid-bench")


def write_page(report: LatencyReport, path: Path) -> None:
    with pages.plot_style():
        latency, accuracy = pages.svg(_latency_plot(report)), pages.svg(_accuracy_plot(report))
    parts = [
        report.summary(),
        latency,
        *(pages.table(columns, rows) for columns, rows in report.tables()),
        *report.notes(),
        pages.tag("h2", "Accuracy against latency"),
        accuracy,
        pages.table(["Machine", ""], report.machine.items()),
    ]
    pages.write_page(path, "mtid-bench", "MTID latency", parts)


def _latency_plot(report: LatencyReport) -> Figure:
    results = report.results
    figure = Figure(figsize=(9, 1 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        axes.barh(row, result.p50_ms, color=pages.BLUE if result.ours else pages.GREY, height=0.6)
        axes.plot(result.times_ms, [row] * len(result.times_ms), "|", color="black", alpha=0.35)
        label = f"{result.p50_ms:.1f}"
        axes.annotate(label, (result.max_ms, row), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(results)), [printable(result.name) for result in results])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("Milliseconds. Bars and numbers are medians; every run has a tick.")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _accuracy_plot(report: LatencyReport) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    scored = [(r.name, r.p50_ms, r.accuracy) for r in report.results if r.accuracy is not None]
    points = [axes.plot(ms, accuracy, "o", markersize=8)[0] for _, ms, accuracy in scored]
    axes.set(xscale="log", xlabel="Median latency, ms", ylabel="Percent", ylim=(-4, 104))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(report.accuracy_measure, loc="left")
    axes.grid(alpha=0.3)
    figure.legend(points, [printable(name) for name, _, _ in scored], loc="outside right center")
    return figure
