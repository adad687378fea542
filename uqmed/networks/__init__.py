"""The layers and networks that the methods add."""

from uqmed.networks.caps import PaperCap, SmallCap
from uqmed.networks.outputs import StoredOutput
from uqmed.networks.restoration import RestorationNet
from uqmed.networks.variational import VariationalNetwork

__all__ = ["RestorationNet", "StoredOutput"]
