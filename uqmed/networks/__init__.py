"""The layers and networks that the methods add."""

from uqmed.networks.caps import PaperCap, SmallCap
from uqmed.networks.mobile_unet import MobileUNet, picture_unet
from uqmed.networks.nodule_net import NoduleNet, nodule_network
from uqmed.networks.outputs import StoredOutput
from uqmed.networks.restoration import RestorationNet
from uqmed.networks.translation import TranslationNet, translation_network
from uqmed.networks.variational import VariationalNetwork

__all__ = [
    "MobileUNet",
    "NoduleNet",
    "RestorationNet",
    "StoredOutput",
    "TranslationNet",
    "nodule_network",
    "picture_unet",
    "translation_network",
]
