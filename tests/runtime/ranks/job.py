"""Simulated ranks that take turns on a fake clock, linked through a store in memory."""

import torch.distributed as dist

from stepwatch.runtime.stalls.timer import Limits
from tests.support.clock import FakeClock
from tests.support.simulated import SimulatedBackend, SimulatedRank

TICK = 0.1


class Job:
    def __init__(self, size, store=None, in_a_file=False, hosted=False, recorders=None, **limits):
        self.store, self.clock, self.slow = store or dist.HashStore(), FakeClock(), {}
        self.ranks = []
        for rank in range(size):
            backend = SimulatedBackend(rank, size, self.store)
            backend.store_is_a_server, backend.first_rank_hosts_store = not in_a_file, hosted
            self.ranks.append(
                SimulatedRank(backend, "run", self.clock, Limits(**limits), recorders)
            )

    def run(self, seconds, train=True):
        """A rank that is not standing takes one step in each tick."""
        for _ in range(round(seconds / TICK)):
            self.clock.advance(TICK)
            for rank in self.ranks:
                if not rank.is_frozen:
                    if train and rank.training._stay is None:
                        rank.train(1, TICK, self.slow.get(rank.rank, 0.0))
                    rank.tick()
                    rank.link.exchange()

    def hang(self, culprit, phase="data", frozen=False):
        for rank in self.ranks:
            if rank.rank != culprit:
                rank.training.stand(self.clock(), waits_in="all_reduce")
            elif frozen:
                rank.is_frozen = True
            else:
                rank.training.stand(self.clock(), phase)

    def recover(self):
        for rank in self.ranks:
            rank.is_frozen = False
            rank.training.move()

    def take_store_away(self, is_away=True):
        for rank in self.ranks:
            rank.backend.connection.is_away = is_away

    def findings(self, kind):
        return [(r.rank, each) for r in self.ranks for each in r.findings if each.kind == kind]

    def verdicts(self):
        """Who gave each, and whom it blames."""
        return [(rank, finding.ranks) for rank, finding in self.findings("culprit")]

    @property
    def states(self):
        return {rank.state.value for rank in self.ranks if not rank.is_frozen}
