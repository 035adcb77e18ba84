"""What a probe measured. These records are also its JSON format; a GB is 10**9 bytes."""

from typing import Literal

from msgspec import Struct


class MemoryPoint(Struct):
    """Copying one buffer of `bytes` to another. The bandwidth counts the read and the write."""

    bytes: int
    median_us: float
    iqr_us: float
    gb_per_s: float


class MatmulPoint(Struct):
    """Multiplying two square matrices of `size` rows."""

    size: int
    dtype: str
    median_us: float
    iqr_us: float
    gflop_per_s: float


class RankSpeed(Struct):
    """One rank's own speed. The rounds repeat the largest size, spread over the probe's run."""

    rank: int
    host: str
    device_name: str
    threads: int
    memory: list[MemoryPoint]
    matmul: list[MatmulPoint]
    memory_rounds_gb_per_s: list[float]
    matmul_rounds_gflop_per_s: list[float]


class CollectivePoint(Struct):
    """One collective over all ranks. Size and bandwidths follow nccl-tests."""

    op: str
    bytes: int
    repeats: int
    median_us: float
    iqr_us: float
    algbw_gb_per_s: float
    busbw_gb_per_s: float


class LinkSpeed(Struct):
    """Sending from one rank to another. The latency is half a round trip of a tiny message."""

    src: int
    dst: int
    same_host: bool
    bytes: int
    latency_us: float
    gb_per_s: float
    best_gb_per_s: float


class Outlier(Struct):
    """A rank or link that stands out. `share` is its best speed over its peers' usual speed."""

    kind: str
    ranks: list[int]
    share: float
    message: str
    advice: str


class ProbeResult(Struct, kw_only=True):
    format: Literal[1] = 1
    kind: Literal["probe"] = "probe"
    world_size: int
    backend: str | None
    device: str
    torch_version: str
    seconds: float
    ranks: list[RankSpeed]
    collectives: list[CollectivePoint]
    links: list[LinkSpeed]
    links_sampled: bool
    findings: list[Outlier]
