"""The parts of a run's state, each as a checkpoint holds it."""
