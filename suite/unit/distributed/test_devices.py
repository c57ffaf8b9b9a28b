"""Which device each rank takes. The machines are mocks: no GPU is used."""

import os
import unittest
from types import SimpleNamespace
from unittest import mock

from goldens import Unavailable
from goldens.distributed.world import own_device


class Waiting(Exception):
    """A rank has reached an exchange that the others have not."""


def devices_of(*ranks):
    """Each rank is its host, the GPUs that it sees, and its environment. They run again after each exchange."""
    rounds = []
    while True:
        offers, devices = [], []
        for rank, (host, gpus, environment) in enumerate(ranks):
            earlier = iter(rounds)

            def exchange(value, earlier=earlier, offers=offers):
                if (answer := next(earlier, None)) is None:
                    offers.append(value)
                    raise Waiting
                return answer

            module = mock.Mock(device_count=gpus.__len__)
            module.get_device_properties = lambda index, gpus=gpus: SimpleNamespace(uuid=gpus[index])
            with (
                mock.patch.dict(os.environ, environment, clear=True),
                mock.patch("socket.gethostname", return_value=host),
                mock.patch("torch.get_device_module", return_value=module),
            ):
                try:
                    devices.append(own_device("cuda", rank, exchange))
                except Unavailable:
                    devices.append("skip")
                except Waiting:
                    pass
        if not offers:
            return devices
        assert len(offers) == len(ranks), "the ranks are out of step"
        rounds.append(offers)


def local(rank, visible=None):
    return {"LOCAL_RANK": str(rank)} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})


class Devices(unittest.TestCase):
    def test_ranks_that_see_every_gpu_take_one_each(self):
        self.assertEqual(devices_of(("h", "ab", local(0)), ("h", "ab", local(1))), ["cuda:0", "cuda:1"])
        slurm = [(host, "ab", {"SLURM_LOCALID": rank}) for host in "hk" for rank in "10"]
        self.assertEqual(devices_of(*slurm), ["cuda:1", "cuda:0"] * 2)

    def test_ranks_that_see_only_their_own_gpu_take_it(self):
        self.assertEqual(devices_of(("h", "a", local(0, "0")), ("h", "b", local(1, "1"))), ["cuda:0"] * 2)
        self.assertEqual(devices_of(("h", "a", local(0, "0")), ("h", "b", local(1, "0"))), ["cuda:0"] * 2)
        self.assertEqual(devices_of(("h", "a", {}), ("k", "b", {})), ["cuda:0"] * 2)

    def test_all_skip_if_two_would_share_a_gpu_or_one_has_none(self):
        self.assertEqual(devices_of(("h", "a", local(0)), ("h", "a", local(1))), ["skip"] * 2)
        self.assertEqual(devices_of(("h", "a", local(0)), ("k", "", local(0))), ["skip"] * 2)
