"""The graph IR. It knows nothing of Thunder or of schedules."""

from .builder import GraphBuilder
from .graph import Graph, GraphError, Node
from .ops import OPS, Kind

__all__ = ["OPS", "Graph", "GraphBuilder", "GraphError", "Kind", "Node"]
