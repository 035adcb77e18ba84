"""From the bytes of a trace file to a RankSummary."""
