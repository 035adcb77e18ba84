"""The parts that run inside a training job."""
