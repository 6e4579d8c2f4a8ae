"""The ROS 2 `node`, its `camera_topics` and `diagnostics`, and the `images` that it reads.

rclpy comes from the user's ROS install. Only `images` works without it.
"""
