import torch

from convops.tools.bench import measure, streams
from convops.tools.bench.cases import STOCK


def test_the_stream_and_the_cache_agree_though_one_has_had_more_steps():
    case = streams.speech(3, 4, False, torch.device("cpu"), torch.float32)
    assert measure.verify(case, measure.FORWARD, [STOCK]) == {}
