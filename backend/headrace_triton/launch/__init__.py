"""Running a `tritonserver` in the foreground."""
