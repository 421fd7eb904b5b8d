"""Loading a model with `tensor_parallel`: each rank loads its share, and the calling process is rank 0."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nybble.collectives.exchanges import Exchange, connect
from nybble.engine.devices import Placement
from nybble.engine.eager import CpuBackend
from nybble.engine.leader import CpuLeader, Leader
from nybble.engine.memory import check_host_memory, parameters
from nybble.engine.sequence import Backend
from nybble.engine.team import Team
from nybble.layers import Architecture, Ranks
from nybble.layers.sharding import sharded
from nybble.loading.ngram_tables import open_tables
from nybble.loading.values import Value, check_names


def lead(
    placement: Placement, devices: list[str], files: Path, architecture: Architecture, arrays: Mapping[str, Value]
) -> Backend:
    """Starts the other ranks, which read the same `files`, and loads rank 0's share."""
    check_names(architecture, arrays)
    placement.check(architecture)
    open_tables(architecture, arrays)  # which downloads their files, as only this rank can
    team = Team(len(devices))
    try:
        team.start()
        team.tell("load", files.absolute(), placement.options, devices)
        team.exchange = exchange = connect(0, team.size, team.gather, placement.gpu)
        backend = load_share(placement, architecture, arrays, exchange, team)
        team.answers()
    except BaseException:
        team.end("the model did not load")
        raise
    assert isinstance(backend, Leader)
    backend.lead(team, devices.count(devices[0]) if placement.gpu else team.size)
    return backend


def load_share(
    placement: Placement, whole: Architecture, arrays: Mapping[str, Value], exchange: Exchange, team: Team | None = None
) -> Backend:
    """Rank 0 has the `team`."""
    own = sharded(whole, Ranks(exchange))
    if placement.gpu is None:  # the ranks share the host's memory, and each has a copy of what is not divided
        held = exchange.gather(np.array([[4 * parameters(own)]], np.float32))
        if not exchange.rank:
            check_host_memory(own, int(held[0, 1:].sum()))
    with placement.reading(whole, arrays, own, shows_progress=bool(team)) as (values, show):

        def advance() -> None:
            show()
            if team:
                team.check()

        if placement.gpu is None:
            return (CpuLeader if team else CpuBackend)(own, values, advance, placement.cache_memory)
        from nybble.engine.gpu_ranks import GpuLeader, GpuRank

        return (GpuLeader if team else GpuRank)(own, values, advance, placement.gpu, placement.cache_memory, exchange)
