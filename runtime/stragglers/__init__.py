"""Why a job is slow, found from step times alone."""
