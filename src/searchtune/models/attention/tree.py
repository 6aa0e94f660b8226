"""The backend of a training pass, which selects FlexAttention or tiled SDPA for each layout."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from searchtune.models.attention import AttentionLayout, ScoreOptions
from searchtune.models.attention.flex import FlexAttentionBackend, can_use_flex
from searchtune.models.attention.sdpa import TiledAttentionBackend, Tiler
from searchtune.models.device import DeviceContext
from searchtune.models.prefix_tree import PrefixTree


class TreeBackend:
    def __init__(
        self, tree: PrefixTree, layouts: dict[int, AttentionLayout], device_context: DeviceContext, is_sparse: bool
    ) -> None:
        """`layouts` is by layer index. With `is_sparse`, layers pass a `SparseIndex`, which only tiled SDPA applies."""
        self._tree, self._layouts = tree, layouts
        self._backends = {
            layout: FlexAttentionBackend(tree, device_context.device, layout.window)
            if not is_sparse and can_use_flex(device_context, layout.head_dim)
            else TiledAttentionBackend(tree, Tiler.from_layout(layout, device_context), layout.window)
            for layout in set(layouts.values())
        }

    def attend(self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: ScoreOptions) -> Tensor:
        return self._backends[self._layouts[layer_index]].attend(query, key, value, options)

    def gather_history(self, owner: object, values: Tensor, lags: range) -> Tensor:
        parents = np.append(self._tree.get_parents(), -1)  # index -1 is a row of zeros, which precedes every root
        ancestors = [np.arange(len(values))]
        for _ in range(max(lags)):
            ancestors.append(parents[ancestors[-1]])
        return pad(values, (0, 0, 0, 1))[torch.from_numpy(np.stack(ancestors)[lags]).to(values.device)]
