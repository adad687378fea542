import doctest
import sys

import pytest
import torch

import uqmed
from tests.inferers.makers import small_network
from uqmed.inferers import METHODS, Windows
from uqmed.tasks import TASKS


@pytest.mark.parametrize("kind", [*METHODS.values(), *TASKS.values(), Windows, uqmed.Result])
def test_a_public_class_has_an_example_that_runs(kind):
    examples = doctest.DocTestParser().get_examples(kind.__doc__)
    assert examples
    given = {"uqmed": uqmed, "network": small_network(), "images": torch.rand(2, 1, 8, 8)}
    exec("".join(example.source for example in examples), vars(sys.modules[kind.__module__]) | given)
