"""Results and running jobs in the terminal."""
