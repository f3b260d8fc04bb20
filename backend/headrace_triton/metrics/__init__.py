"""What is reported through Triton's metrics API."""
