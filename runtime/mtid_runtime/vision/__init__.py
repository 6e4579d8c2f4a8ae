"""From camera frames, clips and pictures to observations."""
