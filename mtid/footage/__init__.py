"""What cameras and robots record: videos, LeRobot datasets and ROS bags, before any decoding.

Labels and features both read them through here, and so share each video's name and clock.
"""
