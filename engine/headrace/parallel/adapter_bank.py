"""Adapters on a model that is sharded. Every rank has the same slots, and its own part of what they hold."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.adapters.adapter import Adapter, Pairs
from headrace.adapters.bank import Bank
from headrace.models.layers.shard import Cut
from headrace.parallel import commands
from headrace.parallel.ranks import Ranks
from headrace.protocol.model_info import AdapterInfo
from headrace_kernels.interface import Kernels


class ShardBank(Bank):
    def __init__(self, cuts: Sequence[Cut | None], kernels: Kernels, info: AdapterInfo, num_slots: int) -> None:
        pairs = zip(cuts, info.sites, strict=True)
        sites = [cut.of(site) if cut else replace(site, widths=(), inputs=0) for cut, site in pairs]
        super().__init__(kernels, replace(info, sites=sites), num_slots)
        self.info, self._cuts = info, cuts

    def pack(self, pairs: Pairs, pinned_as: str | None) -> Adapter:
        own = {
            (site, part): (down[:, cut.inputs], up[cut.outputs[part]])
            for (site, part), (down, up) in pairs.items()
            if (cut := self._cuts[site])
        }
        return super().pack(own, pinned_as)


class LeadingBank(ShardBank):
    """Keeps adapters whole in host memory, and sends one to the other ranks when it gets a slot."""

    def __init__(
        self, ranks: Ranks, cuts: Sequence[Cut | None], kernels: Kernels, info: AdapterInfo, num_slots: int
    ) -> None:
        super().__init__(cuts, kernels, info, num_slots)
        self._ranks = ranks

    def bytes_for(self, pairs: Pairs) -> int:
        return super().bytes_for(pairs) + sum(down.nbytes + up.nbytes for down, up in pairs.values())

    def pack(self, pairs: Pairs, pinned_as: str | None) -> Adapter:
        whole = {key: (np.array(down, np.float32), np.array(up, np.float32)) for key, (down, up) in pairs.items()}
        digest = hashlib.sha256()
        for key, (down, up) in sorted(whole.items(), key=lambda entry: entry[0]):
            digest.update(repr((key, len(down))).encode() + down.tobytes() + up.tobytes())
        return replace(super().pack(whole, pinned_as), digest=digest.digest(), pairs=whole)

    def _copy(self, index: int, adapter: Adapter) -> None:
        pairs = [(*key, *pair) for key, pair in (adapter.pairs or {}).items()]
        answers = self._ranks.ask(commands.FillSlot(index + 1, pairs))
        super()._copy(index, adapter)
        answers()
