"""Peak memory and CPU time of `stepwatch analyze` on one trace, as it grows to 2 GB.

The GPU trace is the public single/nccl-2022-large.json.gz (see STEPWATCH_TRACES), repeated with
its times, ids and step numbers moved on. The CPU trace is the same with only its host events,
so that its operators count as compute and none of them can be dropped. That leaves a collective in
every 6 kB. The sparse one keeps a tenth of them.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from isal import igzip

from benchmarks.analyzer_speed import measure, read_seed

# A child's peak starts from its parent's, so a small process in between does the measuring.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak * (1 if sys.platform == "darwin" else 1024))
"""
EVENT = re.compile(rb"\n  \{\n.*?\n  \}", re.DOTALL)
COLLECTIVE = re.compile(rb'"name": "(?:nccl|gloo):')


def split(text, kind):
    """The text before the events, and the events as a template with `@` where copies differ."""
    start = text.index(b"[", text.index(b'"traceEvents"')) + 1
    events = EVENT.findall(text, start)
    on_gpu = kind == "GPU"
    if not on_gpu:
        events = [each for each in events if re.search(rb'"cpu_op"|"user_annotation"', each)]
    if kind == "CPU, sparse":
        communication = re.compile(rb'"(nccl:|c10d::|record_param_comms)')
        first_tenth = len(events) // 10
        events[first_tenth:] = (e for e in events[first_tenth:] if not communication.search(e))
    body = b",".join(events).replace(b"nccl:", b"nccl:" if on_gpu else b"gloo:")
    # The seed lies within one span of 1,000 s, and its ids and step numbers get a prefix.
    body, moved = re.subn(rb'"ts": 1669783(?=\d{9})', b'"ts": 1669@', body)
    assert moved == body.count(b'"ts"')
    body = re.sub(
        rb'("correlation": |ProfilerStep#)(\d+)', lambda m: m[1] + b"@" + m[2].zfill(7), body
    )
    return text[:start], body


def write(path, head, body, copies):
    with igzip.open(path, "wb", compresslevel=1) as file:
        size = file.write(head)
        for copy in range(copies):
            size += file.write(b"," * bool(copy) + body.replace(b"@", b"%d" % (100 + copy)))
        return size + file.write(b"\n]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="up to 200 MB")
    largest = 2e8 if parser.parse_args().quick else 2e9
    text, truth = read_seed()
    print(f"{'trace':12}{'MB of JSON':>12}{'collectives':>13}{'CPU s':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json.gz")
        for kind in ("GPU", "CPU, sparse", "CPU"):
            head, body = split(text, kind)
            for target in (largest / 10, largest):
                copies = int(target // len(body)) + 1
                size = write(path, head, body, copies)
                command = [sys.executable, "-m", "stepwatch", "analyze", path, "--json"]
                cpu, _, output = measure([sys.executable, "-c", PEAK, *command])
                result, peak = output.rsplit(maxsplit=1)
                (rank,) = json.loads(result)["windows"][0]["ranks"]
                assert rank["collectives"] == copies * len(COLLECTIVE.findall(body)) > 0, rank
                if kind == "GPU":
                    assert abs(rank["compute_us"] / copies / truth["compute_us"] - 1) < 1e-3, rank
                row = f"{size / 1e6:12.0f}{rank['collectives']:13}{cpu:8.2f}{int(peak) / 1e6:9.0f}"
                print(f"{kind:12}{row}", flush=True)


if __name__ == "__main__":
    main()
