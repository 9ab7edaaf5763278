"""The baseline "gnn": the message-passing network of CosmoGraphNet."""

import torch
from torch import Tensor, nn
from torch_geometric.nn.aggr import MultiAggregation

from camels_lake.learn.baselines.networks import MomentLayer, MomentNetwork, perceptron
from camels_lake.learn.loaders import GraphBatch

_EDGE_FEATURES = 3


class _MessagePassingLayer(nn.Module):
    """One round of updates: each edge from its two nodes, then each node from its incoming edges.

    It takes `node_features` numbers per node and `edge_features` per edge, and gives `width` of
    each. With `residual`, the updates are added to the features instead of replacing them.
    """

    def __init__(self, node_features: int, edge_features: int, width: int, residual: bool) -> None:
        """Build the perceptrons that update the edges and the nodes, each with `width` outputs."""
        super().__init__()
        self.edge_model = perceptron(2 * node_features + edge_features, width, width)
        self.node_model = perceptron(node_features + 3 * width + 1, width, width)
        self.gather = MultiAggregation(["sum", "max", "mean"])
        self.residual = residual

    def forward(
        self, nodes: Tensor, edges: Tensor, edge_index: Tensor, global_features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new features of the nodes and the edges. `global_features` is (node, 1)."""
        source, target = edge_index
        messages = self.edge_model(torch.cat([nodes[source], nodes[target], edges], dim=1))
        edges = edges + messages if self.residual else messages
        incoming = self.gather(edges, target, dim_size=len(nodes))
        update = self.node_model(torch.cat([nodes, incoming, global_features], dim=1))
        return nodes + update if self.residual else update, edges


class GraphNetwork(MomentNetwork):
    """A network that passes messages along edges, then pools each graph's nodes to infer labels.

    Each node starts with `node_features` numbers. There are `layers` rounds of message passing,
    and every hidden layer has `width` units.
    """

    def __init__(self, node_features: int, label_count: int, width: int, layers: int) -> None:
        """Build `layers` rounds of message passing, the pooling and the output layers."""
        super().__init__()
        self.layers = nn.ModuleList(
            [_MessagePassingLayer(node_features, _EDGE_FEATURES, width, residual=False)]
            + [_MessagePassingLayer(width, width, width, residual=True) for _ in range(layers - 1)]
        )
        self.pool = MultiAggregation(["sum", "mean", "max"])
        self.head = perceptron(3 * width + 1, width, width, width)
        self.head.extend([nn.ReLU(), MomentLayer(width, label_count)])

    def forward(self, graphs: GraphBatch) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and standard deviation, each over (graph, label)."""
        nodes, edges = graphs.x, graphs.edge_attr
        for layer in self.layers:
            nodes, edges = layer(nodes, edges, graphs.edge_index, graphs.u[graphs.batch])
        pooled = self.pool(nodes, graphs.batch, dim_size=len(graphs.u))
        return self.head(torch.cat([pooled, graphs.u], dim=1))

    def loss(self, terms: Tensor) -> Tensor:
        """Return CosmoGraphNet's moment loss, which sums over labels before taking logarithms."""
        return terms.mean(0).sum(1).log().sum()
