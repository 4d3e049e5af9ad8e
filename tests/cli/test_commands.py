import json
import shutil
from importlib import metadata

import pytest
import torch
from PIL import Image
from torch import nn

import qnet
from qnet.data import open_dataset
from qnet.errors import MissingFileError
from tests.helpers import TINY, run_python, write_photos


@pytest.fixture
def digit(tmp_path):
    """A test image, enlarged and in colour, and its label."""
    test = open_dataset("digits").splits["test"]
    path = tmp_path / "[bold] é.png"
    Image.fromarray(test.images[0, ..., 0]).resize((64, 64), Image.NEAREST).convert("RGB").save(
        path
    )
    return path, str(test.labels[0])


def test_train_puts_results_on_stdout_and_progress_on_stderr(qnet_command):
    status, out, error = qnet_command("train", "digits", *TINY)
    assert status == 0
    assert all(
        part in out for part in ("% packed", "in float32", "tensorboard --logdir runs/digits/")
    )
    assert "epoch 1/1" in error
    assert "epoch" not in out


def test_convert_eval_and_inspect(qnet_command, digits_run):
    checkpoint = digits_run.dir / "last.pt"
    assert (
        "360 samples" in qnet_command("convert", checkpoint, "-o", "m.qnet", "--data", "digits").out
    )
    assert "not checked" in qnet_command("convert", checkpoint, "-o", "m.qnet").out
    for model, key in [(checkpoint, "top1"), ("m.qnet", "packed_top1")]:
        score = json.loads(qnet_command("eval", model, "--data", "digits", "--json").out)
        assert (score["top1"], score["count"]) == (digits_run.metrics[key], 360)
        assert "Classes (10): 0, 1, 2" in qnet_command("inspect", model).out
    assert qnet_command("inspect", "m.qnet").out.count("W1A1") == 16


def test_bench_gives_latency_throughput_and_each_layer(qnet_command, digits_run):
    bench = "bench", digits_run.dir / "model.qnet", "--seconds", 0, "--threads", 2
    timing = json.loads(qnet_command(*bench, "--batch-size", 3, "--json").out)
    assert 0 < timing["latency_ms"] <= timing["latency_p90_ms"]
    assert (timing["batch_size"], "2 thread(s)" in timing["engine"]) == (3, True)
    products = [layer for layer in timing["layers"] if layer["macs"]]
    graph = qnet.load(bench[1]).graph
    assert [p["name"] for p in products] == [n.layer for n in graph.nodes if hasattr(n, "layer")]
    assert sum(layer["kernel"] == "bits" for layer in products) == 16
    assert all(layer["ms"] > 0 for layer in products)
    out = qnet_command(*bench).out
    assert all(part in out for part in ("stage1.0.conv", "GMAC/s", "Latency: ", "samples/s"))
    assert "at most" in qnet_command(*bench, "--batch-size", 10**9).error
    assert "qnet convert" in qnet_command("bench", digits_run.dir / "last.pt").error


def test_predict_answers_alike_with_and_without_options(qnet_command, digits_run, digit):
    predict = "predict", digits_run.dir / "model.qnet", digit[0], digit[0]
    for form in ([], ["--json"]):
        plain = qnet_command(*predict, *form)
        assert (plain.status, plain.out.count(".png")) == (0, 2)
        assert plain == qnet_command(*predict, *form, "--threads", 1)


def test_predict_takes_folders(qnet_command, digits_run, digit, tmp_path):
    for name in ("b.PNG", "a/deep.png", ".hidden/c.png", "._b.png", "notes.txt"):
        (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(digit[0], tmp_path / "new" / name)
    predict = "predict", digits_run.dir / "model.qnet"
    rows = [line.split("\t") for line in qnet_command(*predict, "new", digit[0]).out.splitlines()]
    assert [row[0] for row in rows] == ["new/a/deep.png", "new/b.PNG", str(digit[0])]
    assert {row[1] for row in rows} == {digit[1]}
    (tmp_path / "empty").mkdir()
    assert "empty holds no images" in qnet_command(*predict, "empty").error


def test_predict_follows_links_as_training_does(qnet_command, digits_run, digit, tmp_path):
    new, elsewhere = tmp_path / "new", tmp_path / "elsewhere"
    for folder in (new, elsewhere):
        folder.mkdir()
        shutil.copy(digit[0], folder / "a.png")
    (new / "linked").symlink_to(elsewhere)
    (elsewhere / "circle").symlink_to(new)
    predict = "predict", digits_run.dir / "model.qnet", "new"
    paths = [line.split("\t")[0] for line in qnet_command(*predict).out.splitlines()]
    assert paths == ["new/a.png", "new/linked/a.png"]
    (new / "gone.png").symlink_to(tmp_path / "nowhere.png")
    assert "new/gone.png does not exist" in qnet_command(*predict).error


def test_names_stay_plain_text_in_any_terminal(tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[2].bias.data = torch.tensor([20.0, 0])
    preprocess = qnet.Preprocess(resize=8, crop=8, mean=[0] * 3, std=[1] * 3)
    qnet.export(model, torch.ones(1, 3, 8, 8), tmp_path / "m.qnet", preprocess, ["\x1b[2J猫", "b"])
    Image.new("RGB", (8, 8)).save(tmp_path / "a\tb.png")
    code = f"""
        import contextlib, os, sys, qnet.cli
        os.chdir({str(tmp_path)!r})
        with contextlib.suppress(SystemExit):
            sys.argv[1:] = ["predict", "m.qnet", "a\\tb.png"]
            qnet.cli.main()
        sys.argv[1:] = ["inspect", "\\x1b[2J"]
        qnet.cli.main()"""
    result = run_python(code, PYTHONIOENCODING="ascii")
    assert result.stdout == "a\\tb.png\t\\x1b[2J\\u732b\t100.0%\n"
    assert result.stderr == "error: \\x1b[2J does not exist\n"


def test_a_runs_folder_stays_plain_text(qnet_command):
    status, out, error = qnet_command("train", "digits", *TINY, "run.dir=\x1b[2J")
    assert status == 0
    assert "\x1b" not in out + error
    assert "Wrote \\x1b[2J/model.qnet" in out


def test_the_version_is_the_installed_one(qnet_command):
    assert qnet_command("--version") == (0, f"qnet {metadata.version('qnet-toolkit')}\n", "")


def test_a_dry_run_shows_the_config_the_model_and_a_step(qnet_command, tmp_path):
    status, out, _ = qnet_command("train", "digits", *TINY, "--dry-run")
    assert status == 0
    assert all(part in out for part in ("width: 0.125", "binary MACs", "One step gave the loss"))
    assert not any(tmp_path.iterdir())


def test_eval_reports_each_class_and_skips_on_request(qnet_command, tmp_path):
    """The model says "[b]red" wherever red is the strongest colour, and else "blue"."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2, bias=False))
    model[2].weight.data = torch.tensor([[1.0, 0, 0], [0, 0, 1]])
    preprocess = qnet.Preprocess(resize=8, crop=8, mean=[0] * 3, std=[1] * 3)
    qnet.export(model, torch.ones(1, 3, 8, 8), "m.qnet", preprocess, ["[b]red", "blue"])
    photos = write_photos(tmp_path / "photos", ("red", "blue"), count=5)
    (photos / "red/0.jpg").rename(photos / "blue/mistake.jpg")
    (photos / "red").rename(photos / "[b]red")
    (photos / "blue/cut.jpg").write_bytes((photos / "blue/1.jpg").read_bytes()[:-40])

    assert "cut.jpg cannot be decoded" in qnet_command("eval", "m.qnet", "--data", photos).error
    command = "eval", "m.qnet", "--data", photos, "--skip-corrupt"
    assert json.loads(qnet_command(*command, "--json").out) == {
        **{"top1": 90, "top5": 100, "count": 10, "split": "all", "skipped": 1},
        "classes": [
            {"name": "[b]red", "count": 4, "precision": 80, "recall": 100},
            {"name": "blue", "count": 6, "precision": 100, "recall": 500 / 6},
        ],
    }
    assert "[b]red 4 80.00% 100.00%" in " ".join(qnet_command(*command).out.split())


def test_checkpoint_and_packed_file_give_one_answer(qnet_command, digits_run, digit):
    path, label = digit
    (first,), (second,) = (
        json.loads(qnet_command("predict", digits_run.dir / name, path, "--json").out)
        for name in ("last.pt", "model.qnet")
    )
    probability = pytest.approx(second["probability"], abs=1e-4)
    assert first == {
        "path": str(path),
        "label": label,
        "index": int(label),
        "probability": probability,
    }
    assert qnet_command("predict", digits_run.dir / "model.qnet", path).out.startswith(
        f"{path}\t{label}"
    )


def test_predict_takes_one_image_or_many(digits_run, digit):
    model, test = qnet.load(digits_run.dir / "model.qnet"), open_dataset("digits").splits["test"]
    for single in (digit[0], str(digit[0]), test.images[0], test.images[0, ..., 0]):
        assert [answer.label for answer in model.predict(single)] == [digit[1]]
    right = sum(p.index == y for p, y in zip(model.predict(test.images), test.labels, strict=True))
    assert 100 * right / 360 == digits_run.metrics["packed_top1"]


def test_help_predict_and_load_never_import_torch(digits_run, digit):
    result = run_python(f"""
        import contextlib, sys, qnet, qnet.cli
        model = {str(digits_run.dir / "model.qnet")!r}
        qnet.load(model)
        predict, parsed = ["predict", model, {str(digit[0])!r}], False
        for sys.argv[1:] in (["--help"], predict, ["inspect", model], predict):
            with contextlib.suppress(SystemExit):
                qnet.cli.main()
            # typer itself imports pydantic once it has a path to parse.
            parsed |= sys.argv[1] == "inspect"
            assert parsed or "pydantic" not in sys.modules
        print({{"torch", "qnet.config", "sklearn"}} & set(sys.modules))""")
    assert result.stdout.endswith("%\nset()\n"), result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train digits train.epoch=3", "Did you mean 'epochs'"),
        ("train digits model.block=raect", "Did you mean 'react'"),
        ("train cifar10_resnet18 data.path=absent", "absent does not exist"),
        ("train digits run.dir=text/run", "cannot write text/run"),
        ("convert absent.pt -o out.qnet", "absent.pt does not exist"),
        ("convert text -o out.qnet", "text is not a checkpoint"),
        ("convert last.pt -o last.pt", "would be lost"),
        ("convert last.pt -o out.qnet --mean 1", "has its own"),
        ("eval model.qnet --data digits --device tpu", "'cpu' or 'cuda'"),
        ("eval text --data digits", "not a .qnet file"),
        ("eval model.qnet --data .", "not in a known format"),
        ("eval model.qnet --data digits --split val", "no 'val' split, only train, test"),
        ("predict model.qnet text", "text is not an image"),
        ("inspect .", "cannot read ."),
    ],
)
def test_mistakes_get_a_short_message(qnet_command, digits_run, tmp_path, arguments, message):
    (tmp_path / "text").write_text("plain text")
    for name in ("last.pt", "model.qnet"):
        shutil.copy(digits_run.dir / name, tmp_path)
    status, out, error = qnet_command(*arguments.split())
    assert (status, out) == (1, "")
    assert message in error
    assert len(list(tmp_path.iterdir())) == 3


def test_a_traceback_on_request(qnet_command, monkeypatch):
    monkeypatch.setenv("QNET_TRACEBACK", "1")
    with pytest.raises(MissingFileError):
        qnet_command("inspect", "absent")


def test_doctor_reports_and_gives_remedies(qnet_command, monkeypatch):
    status, out, _ = qnet_command("doctor")
    assert status == 0
    assert all(
        part in out for part in ("torch", "portable", "GPU", "self-test equals the reference")
    )
    version = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: "2.4" if name == "torch" else version(name)
    )
    status, out, _ = qnet_command("doctor")
    assert status == 1
    assert all(part in out for part in ("2.4 is too old", "pip install 'torch>=2.11'"))


@pytest.mark.gpu
def test_doctor_tests_each_gpu_kernel(qnet_command):
    lines = qnet_command("doctor").out.splitlines()
    assert {"QActivation", "xnor"} <= {
        line.split()[2] for line in lines if line.startswith("ok      GPU")
    }


def test_convert_reads_bmxnet(qnet_command, test_data, tmp_path):
    source = test_data / "bmxnet/binarized_mnist_64bit-0001.params"
    image, convert = test_data / "images/hopper.png", ("convert", source, "-o", "m.qnet")
    assert "needs --input-shape" in qnet_command(*convert).error
    assert qnet_command(*convert, "--input-shape", "1,28,28").out.count("W1A1") == 2
    assert "--mean, --std or --resize" in qnet_command("predict", "m.qnet", image).error
    (tmp_path / "labels").write_text("\n".join(f"digit {n}" for n in range(10)))
    qnet_command(*convert, "--input-shape", "1,28,28", "--std", "255", "--labels", "labels")
    assert "\tdigit " in qnet_command("predict", "m.qnet", image).out
