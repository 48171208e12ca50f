"""A repro builds the kernel that the job had, whatever limited its clusters."""

from dataclasses import replace

import pytest
import torch

from thunder_fuser import options
from thunder_fuser.diagnostics.replay import kernel_plan_of
from thunder_fuser.fusion import Fusion
from thunder_fuser.runtime import emulator
from thunder_fuser.scheduling.target import TINY

from ..compiler.patterns import softmax
from ..compiler.support import graph_of
from .support import loaded


@pytest.mark.parametrize(("limit", "disable", "cluster"), [(8, "", 4), (2, "", 2), (8, "clusters", 1)])
def test_a_repro_has_the_clusters_of_its_call(limit, disable, cluster):
    x = torch.randn(4, 4096)
    fusion = Fusion("Fusion0", graph_of(softmax(1), [x]), x.device)
    with emulator.configured(target=replace(TINY, cluster_limit=limit)), options(enable="emulator", disable=disable):
        torch.testing.assert_close(fusion(x)[0], x.softmax(1))
        text = fusion.repro()
    (segment,) = fusion.segments
    assert segment.launches[0].cluster == cluster
    assert [again.cuda_source for again in kernel_plan_of(loaded(text)).segments] == [segment.cuda_source]
    assert ("cluster_limit" in text) == (limit != 8)
