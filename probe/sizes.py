"""What to measure: doubling sizes, and which ranks exchange messages when."""

MIB = 1 << 20
# Every pair is measured up to 16 ranks. Above that the probe's time stops growing.
MOST_LINK_ROUNDS = 15

Pair = tuple[int, int]


def doubling(smallest: int, largest: int) -> list[int]:
    """`smallest`, twice that, and so on up to `largest`; never empty."""
    sizes = [smallest]
    while sizes[-1] * 2 <= largest:
        sizes.append(sizes[-1] * 2)
    return sizes


def link_rounds(world_size: int) -> list[list[Pair]]:
    """Rounds of pairs in which no rank appears twice, so that a round's pairs can run at once.

    A round pairs each rank with `rank ^ mask`. All masks give all pairs. A sample starts with the
    powers of two, which tie every rank to near and far ones and connect the whole job.
    """
    bits = (world_size - 1).bit_length()
    masks = [1 << bit for bit in range(bits)]
    others = (mask for mask in range(1, 1 << bits) if mask & (mask - 1))
    masks += [mask for _, mask in zip(range(MOST_LINK_ROUNDS - bits), others, strict=False)]
    return [
        [(rank, rank ^ mask) for rank in range(world_size) if rank < rank ^ mask < world_size]
        for mask in masks
    ]
