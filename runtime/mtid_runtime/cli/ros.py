"""`mtid-ros`."""

from contextlib import nullcontext
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mtid_runtime.cli.command import (
    BackendOption,
    BundleArgument,
    JournalOption,
    JournalSizeOption,
    PrecisionOption,
    new_app,
)
from mtid_runtime.errors import InputError, MissingExtraError
from mtid_runtime.planner import Planner
from mtid_runtime.robot.journal.writer import MAX_MB, Journal

app = new_app()


class _WithRosArguments(TyperCommand):
    """Sets aside, in `context.obj`, everything from a `--ros-args` to the next `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours: list[str] = []
        ctx.obj, inside = [], False
        for argument in args:
            inside |= argument == "--ros-args"
            (ctx.obj if inside else ours).append(argument)
            inside &= argument != "--"
        return super().parse_args(ctx, ours)


@app.command(cls=_WithRosArguments)
def ros(
    context: typer.Context,
    bundle: BundleArgument,
    journal: JournalOption = None,
    journal_mb: JournalSizeOption = MAX_MB,
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    threads: Annotated[int | None, typer.Option(help="Default: every usable core.")] = None,
) -> None:
    """Publish routes from a camera, as a ROS 2 node. Remappings and parameters follow --ros-args.

    For example: --ros-args -r image:=/camera/image_raw -p goal:="pour water"
    """
    try:
        import rclpy

        from mtid_runtime.robot.ros.node import RouteNode
    except ImportError as error:
        raise MissingExtraError(
            f"This needs ROS 2 ({error}). Run `source /opt/ros/humble/setup.bash`, or your own "
            "release's, and install MTID in an environment made by ROS's Python with "
            "`python3 -m venv --system-site-packages`."
        ) from None

    try:
        rclpy.init(args=context.obj)
    except RuntimeError as error:
        raise InputError(
            f"ROS could not start with these --ros-args: {error}. The bundle and flags such as "
            "--backend go before --ros-args."
        ) from None
    try:
        with (
            nullcontext() if journal is None else Journal(journal, journal_mb) as kept,
            Planner.load(bundle, backend, precision, threads=threads) as planner,
        ):
            node = rclpy.create_node("mtid")
            with RouteNode(node, planner, kept):
                node.get_logger().info(f"Routing with {planner.backend} {planner.precision}.")
                try:
                    rclpy.spin(node)
                except Exception:
                    if rclpy.ok():  # a signal ends the spin with one of several errors
                        raise
    finally:
        rclpy.try_shutdown()
