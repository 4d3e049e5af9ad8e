"""Apart from the other fixtures, so that the kernels' tests can run without torch."""

import pytest

from qnet.runtime.cpu import instruction_sets


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("QNET_CPU_ISA", request.param)
    return request.param
