"""LoRA adapters on a sharded model. Every rank has the same slots, and its own part of what they hold."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.adapters.adapter import Adapter, LoraMatrices
from headrace.adapters.bank import AdapterBank
from headrace.models.layers.shard import LinearSlice
from headrace.parallel import commands
from headrace.parallel.followers import Followers
from headrace.protocol.model_info import AdapterInfo
from headrace_kernels.interface import Kernels


class ShardBank(AdapterBank):
    """Takes whole adapters, and keeps only this rank's part of each."""

    def __init__(self, cuts: Sequence[LinearSlice | None], kernels: Kernels, info: AdapterInfo, num_slots: int) -> None:
        local_sites = [
            cut.local_site(site) if cut else replace(site, widths=(), inputs=0)
            for cut, site in zip(cuts, info.sites, strict=True)
        ]
        super().__init__(kernels, replace(info, sites=local_sites), num_slots)
        self.info = info
        self._cuts = cuts

    def pack(self, pairs: LoraMatrices, pinned_as: str | None) -> Adapter:
        local_pairs = {}
        for (site, part), (down, up) in pairs.items():
            if cut := self._cuts[site]:
                local_pairs[site, part] = (down[:, cut.inputs], up[cut.outputs[part]])
        return super().pack(local_pairs, pinned_as)


class LeaderBank(ShardBank):
    """Rank 0's bank. It keeps adapters whole in host memory, and sends one to the followers when it gets a slot."""

    def __init__(
        self,
        followers: Followers,
        cuts: Sequence[LinearSlice | None],
        kernels: Kernels,
        info: AdapterInfo,
        num_slots: int,
    ) -> None:
        super().__init__(cuts, kernels, info, num_slots)
        self._followers = followers

    def bytes_for(self, pairs: LoraMatrices) -> int:
        return super().bytes_for(pairs) + sum(down.nbytes + up.nbytes for down, up in pairs.values())

    def pack(self, pairs: LoraMatrices, pinned_as: str | None) -> Adapter:
        whole = {key: (np.array(down, np.float32), np.array(up, np.float32)) for key, (down, up) in pairs.items()}
        # The digest goes into block hashes, so it must cover the parts of the other ranks too.
        digest = hashlib.sha256()
        for key in sorted(whole):
            down, up = whole[key]
            digest.update(repr((key, len(down))).encode() + down.tobytes() + up.tobytes())
        return replace(super().pack(whole, pinned_as), digest=digest.digest(), pairs=whole)

    def _copy(self, index: int, adapter: Adapter) -> None:
        pairs = [(site, part, down, up) for (site, part), (down, up) in (adapter.pairs or {}).items()]
        wait_for_replies = self._followers.call(commands.LoadAdapter(index + 1, pairs))
        super()._copy(index, adapter)
        wait_for_replies()
