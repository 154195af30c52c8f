"""A variant whose program runs on the host, so that the cache is tested without a GPU.

Run as a script, it prints the sum and how many times it compiled.
"""

from dataclasses import dataclass

import torch

from fa_core.backend.compiler import Kernel

compiled = []


@dataclass(frozen=True)
class Adder:
    amount: int
    name = "adder"

    def program(self):
        from cutlass import AddressSpace, Int32, cute

        compiled.append(self)
        amount = self.amount

        @cute.jit
        def add(value):
            value[0] += amount

        on_host = AddressSpace.generic
        return add, (cute.runtime.make_fake_tensor(Int32, (1,), (1,), memspace=on_host),)


def add_to_ten(amount, arch="sm_90a"):
    value = torch.tensor([10], dtype=torch.int32)
    Kernel(Adder(amount), arch).launcher()(value)
    return value.item()


if __name__ == "__main__":
    print(add_to_ten(5), len(compiled))
