"""What every part needs: wording of figures, errors, checks, logging, threads and processes."""
