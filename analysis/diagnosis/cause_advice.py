"""What to try for the causes of a slow job that are no one rank's fault."""

FOR_HEAVY_STAGE = (
    "move layers from it to the other stages, and count the embedding and the loss as layers"
)
FOR_BUBBLES = "shrink the bubbles: use more micro-batches in a step, or an interleaved schedule"
FOR_TURNS = "give the ranks equal work in each step: pack sequences, or batch them by length"
FOR_GARBAGE_COLLECTION = (
    "call gc.freeze() after set-up, or gc.disable() and then gc.collect() on all ranks in the "
    "same step"
)
