from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.serialization import config as torch_config

from qnet.checkpoint import Checkpoint, load_tensors
from qnet.config import Config
from qnet.errors import FormatError, QNetWarning, TrainingError


def test_a_checkpoint_is_plain_data_that_rebuilds_its_model(digits_run):
    content = torch.load(digits_run.dir / "last.pt", weights_only=True)
    assert (content["format_version"], content["classes"]) == (2, list("0123456789"))
    assert content["config"]["data"]["path"] == "digits"
    x = torch.randn(3, 1, 8, 8)
    torch.testing.assert_close(
        Checkpoint.load(digits_run.dir / "last.pt").model()(x), digits_run.model(x)
    )


def test_a_nan_weight_never_replaces_a_good_checkpoint(digits_run, tmp_path):
    checkpoint, path = Checkpoint.load(digits_run.dir / "last.pt"), tmp_path / "c.pt"
    checkpoint.save(path)
    good = path.read_bytes()
    broken = replace(checkpoint, weights=checkpoint.weights | {"w": torch.tensor(torch.nan)})
    with pytest.raises(TrainingError, match="w is not finite"):
        broken.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [good]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 99}, "version 99, newer"),
        ({"format_version": 1}, "incomplete"),
        ({"weight": torch.ones(1)}, "not a qnet checkpoint"),
        ({"format_version": 0}, "not a qnet checkpoint"),
        ({"format_version": 1, "code": print}, r"not a checkpoint .* would run builtins\.print"),
        (torch.nn.Linear(1, 1), r"would run torch\.nn\S+Linear.*state_dict"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "c.pt")
    with pytest.raises(FormatError, match=message):
        Checkpoint.load(tmp_path / "c.pt")


def test_a_flipped_bit_in_a_weight_is_noticed(tmp_path):
    torch.save({"w": torch.ones(9)}, path := tmp_path / "c.pt")
    ones, spoilt = np.ones(9, "<f4"), np.array([1.5, *[1] * 8], "<f4")
    path.write_bytes(path.read_bytes().replace(ones.tobytes(), spoilt.tobytes()))
    with pytest.raises(FormatError, match="damaged"):
        load_tensors(path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_files_load_whatever_torchs_own_settings(tmp_path, is_zip):
    with torch_config.patch({"save.compute_crc32": False, "load.mmap": True}):
        torch.save({"w": torch.ones(1)}, tmp_path / "c.pt", _use_new_zipfile_serialization=is_zip)
        assert load_tensors(tmp_path / "c.pt") == {"w": 1}


def test_extra_state_that_will_not_load_is_announced(tmp_path):
    checkpoint = Checkpoint(Config(), ("a", "b"), None, {"_extra_state": {"count": 1}})
    checkpoint.save(tmp_path / "c.pt")
    assert Checkpoint.load(tmp_path / "c.pt").weights == checkpoint.weights
    with pytest.warns(QNetWarning, match=r"will not load .*c\.pt.* holds numpy"):
        replace(checkpoint, weights={"_extra_state": np.ones(1)}).save(tmp_path / "c.pt")
