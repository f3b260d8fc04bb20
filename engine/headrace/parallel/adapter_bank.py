"""LoRA adapters on a sharded model. Every rank has the same slots, and its own part of what they hold."""

import hashlib
from dataclasses import replace

import numpy as np

from headrace.adapters.adapter import Adapter, AdapterWeights
from headrace.adapters.bank import AdapterBank
from headrace.parallel import commands
from headrace.parallel.followers import Followers
from headrace.protocol.model_info import AdapterInfo
from headrace.runner.model_loader import LoadedModel
from headrace_kernels.interface import Kernels


class ShardBank(AdapterBank):
    """Takes whole adapters, and keeps only this rank's part of each."""

    def __init__(self, loaded: LoadedModel, kernels: Kernels, info: AdapterInfo, num_slots: int) -> None:
        cuts = loaded.lora_cuts
        local_sites = [
            cut.local_site(site) if cut else replace(site, widths=(), inputs=0)
            for cut, site in zip(cuts, info.sites, strict=True)
        ]
        super().__init__(
            kernels, replace(info, sites=local_sites), num_slots, (loaded.shard.is_first, loaded.shard.is_leader)
        )
        self.info = info
        self._cuts = cuts

    def pack(self, weights: AdapterWeights, pinned_as: str | None) -> Adapter:
        pairs = {}
        factors = {}
        for (site, part), (down, up) in weights.pairs.items():
            if cut := self._cuts[site]:
                pairs[site, part] = (down[:, cut.inputs], up[cut.outputs[part]])
                if (site, part) in weights.factors:
                    factors[site, part] = weights.factors[site, part][cut.outputs[part]]
        return super().pack(replace(weights, pairs=pairs, factors=factors), pinned_as)


class LeaderBank(ShardBank):
    """Rank 0's bank. It keeps adapters whole in host memory, and sends one to the followers when it gets a slot."""

    def __init__(
        self,
        followers: Followers,
        loaded: LoadedModel,
        kernels: Kernels,
        info: AdapterInfo,
        num_slots: int,
    ) -> None:
        super().__init__(loaded, kernels, info, num_slots)
        self._followers = followers

    def bytes_for(self, weights: AdapterWeights) -> int:
        return super().bytes_for(weights) + sum(array.nbytes for array in weights.arrays())

    def pack(self, weights: AdapterWeights, pinned_as: str | None) -> Adapter:
        pairs = {
            key: (np.array(down, np.float32), np.array(up, np.float32)) for key, (down, up) in weights.pairs.items()
        }
        whole = replace(weights, pairs=pairs)
        # The digest goes into block hashes, so it must cover the parts of the other ranks too.
        digest = hashlib.sha256()
        for key in sorted(pairs):
            down, up = pairs[key]
            digest.update(repr((key, len(down))).encode() + down.tobytes() + up.tobytes())
        for name, array in (*sorted(whole.factors.items()), ("embedding", whole.embedding), ("head", whole.head)):
            if array is not None:
                digest.update(repr((name, len(array))).encode() + array.tobytes())
        return replace(super().pack(whole, pinned_as), digest=digest.digest(), weights=whole)

    def _copy(self, index: int, adapter: Adapter) -> None:
        whole = adapter.weights
        assert whole is not None
        pairs = [(site, part, down, up) for (site, part), (down, up) in whole.pairs.items()]
        factors = [(site, part, values) for (site, part), values in whole.factors.items()]
        embeddings = [] if whole.embedding is None else [whole.embedding]
        wait_for_replies = self._followers.call(commands.LoadAdapter(index + 1, pairs, factors, embeddings))
        super()._copy(index, adapter)
        wait_for_replies()
