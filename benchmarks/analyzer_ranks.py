"""How the analysis grows with the ranks, from trace files to analysis.json.

    python -m benchmarks.analyzer_ranks [--quick]

The job is simulated: tensor parallel in groups of 8, data parallel across them, one slow loader,
a clock of its own on each host, and one event in a hundred lost.
"""

import argparse
import random
import tempfile
import time

from stepwatch.analysis.analyze import analyze_summaries
from stepwatch.analysis.readers.reader import summarize
from tests.analysis.synthetic import tensor_and_data_parallel

PER_HOST = 8
SLOW_RANK = 11


def measure(world_size, style):
    job = tensor_and_data_parallel(
        world_size,
        PER_HOST,
        layers=12,
        delays={SLOW_RANK: 20_000},
        style=style,
        noise=0.03,
        jitter=4,
    )
    chance = random.Random(0)
    clocks = [chance.uniform(-5e6, 5e6) for _ in range(world_size // PER_HOST)]
    with tempfile.TemporaryDirectory() as folder:
        paths = job.write(
            folder,
            skew={rank: clocks[rank // PER_HOST] for rank in job.world},
            drop=0.01,
            host=lambda rank: f"node{rank // PER_HOST}",
        )
        began = time.process_time()
        summaries = [summarize(path) for path in paths]
        read = time.process_time()
    analysis = analyze_summaries(summaries)
    size = len(analysis.to_json())
    ended = time.process_time()
    (window,) = analysis.windows
    matched = sum(rank.matched for rank in window.ranks)
    return {
        "read": read - began,
        "analyse": ended - read,
        "size": size,
        "matched": matched / sum(rank.collectives for rank in window.ranks),
        "straggler": window.straggler.rank if window.straggler else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="stop at 128 ranks")
    sizes = (16, 128) if parser.parse_args().quick else (16, 104, 1024)
    print(f"CPU time in one process. The slow rank is {SLOW_RANK}.")
    print(
        "traces     ranks  read s  analyse s  ms/rank  against first  JSON MB  matched  straggler"
    )
    for style in ("nccl", "nccl-2024", "gloo"):
        measure(sizes[0], style)  # Imports and caches.
        first = None
        for world_size in sizes:
            row = measure(world_size, style)
            each = (row["read"] + row["analyse"]) / world_size
            first = first or each
            print(
                f"{style:<10} {world_size:>5} {row['read']:>7.2f} {row['analyse']:>10.2f} "
                f"{each * 1e3:>8.2f} {each / first:>13.2f}x {row['size'] / 1e6:>8.2f} "
                f"{row['matched']:>8.1%} {row['straggler']!s:>10}",
                flush=True,
            )


if __name__ == "__main__":
    main()
