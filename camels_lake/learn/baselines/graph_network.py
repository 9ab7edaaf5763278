"""The message-passing network of CosmoGraphNet."""

import torch
from torch import Tensor, nn
from torch_geometric.nn.aggr import MultiAggregation

from camels_lake.learn.baselines.networks import MomentNetwork, Moments, perceptron
from camels_lake.learn.loaders import GraphBatch

EDGE_FEATURES = 3


class _Layer(nn.Module):
    def __init__(self, node_features: int, edge_features: int, width: int, residual: bool) -> None:
        super().__init__()
        self.edge_model = perceptron(2 * node_features + edge_features, width, width)
        self.node_model = perceptron(node_features + 3 * width + 1, width, width)
        self.gather = MultiAggregation(["sum", "max", "mean"])
        self.residual = residual

    def forward(
        self, nodes: Tensor, edges: Tensor, ends: Tensor, overall: Tensor
    ) -> tuple[Tensor, Tensor]:
        source, target = ends
        messages = self.edge_model(torch.cat([nodes[source], nodes[target], edges], dim=1))
        edges = edges + messages if self.residual else messages
        incoming = self.gather(edges, target, dim_size=len(nodes))
        update = self.node_model(torch.cat([nodes, incoming, overall], dim=1))
        return nodes + update if self.residual else update, edges


class GraphNetwork(MomentNetwork):
    """Updates edges and then nodes in each layer, and pools the nodes of each graph."""

    def __init__(self, node_features: int, parameters: int, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [_Layer(node_features, EDGE_FEATURES, width, residual=False)]
            + [_Layer(width, width, width, residual=True) for _ in range(layers - 1)]
        )
        self.pool = MultiAggregation(["sum", "mean", "max"])
        self.head = perceptron(3 * width + 1, width, width, width)
        self.head.extend([nn.ReLU(), Moments(width, parameters)])

    def forward(self, graphs: GraphBatch) -> tuple[Tensor, Tensor]:
        nodes, edges = graphs.x, graphs.edge_attr
        for layer in self.layers:
            nodes, edges = layer(nodes, edges, graphs.edge_index, graphs.u[graphs.batch])
        pooled = self.pool(nodes, graphs.batch, dim_size=len(graphs.u))
        return self.head(torch.cat([pooled, graphs.u], dim=1))

    def loss(self, terms: Tensor) -> Tensor:
        return terms.mean(0).sum(1).log().sum()
