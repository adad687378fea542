"""Structures: their names, their masks in a box each, and what can be measured on those."""

from uqmed.structures.masks import Annotation, Box, Mask
from uqmed.structures.names import Structure, Structures
