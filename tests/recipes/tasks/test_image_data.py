"""The image recipe and its folders."""

import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

import qat
from qat.utils import seeded
from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.tasks.registry import task_for

NOT_TEXT = {"seq_len": None, "model": None, "learning_rate": None}


def stripes(label, random):
    image = random.integers(0, 100, (20, 20), dtype=np.uint8)
    (image if label else image.T)[::4] += 150
    return image


@pytest.fixture
def pictures(tmp_path):
    random = np.random.default_rng(0)
    for number in range(24):
        folder = tmp_path / "pictures" / ("across" if number % 2 else "down")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(stripes(number % 2, random)).convert("RGBA" if number % 3 else "L").save(
            folder / f"{number}.PNG"
        )
        (folder / ".DS_Store").touch()
        (folder / "._0.png").touch()
    return tmp_path / "pictures"


def test_images_from_a_folder(command, pictures, tmp_path):
    result = command(
        "train",
        recipe="image",
        train=pictures,
        eval=pictures,
        pretrain_steps=40,
        batch_size=8,
        **NOT_TEXT,
    )
    assert result["accuracy"]["float"] == result["accuracy"]["qat"] == 1
    main(
        [
            "export",
            "--run",
            str(tmp_path / "run"),
            "--out",
            str(tmp_path / "out"),
            "--format",
            "packed",
        ]
    )
    assert (tmp_path / "out/packed.safetensors").stat().st_size < 80_000
    (pictures / "down/broken.jpg").write_text("no image")
    with pytest.raises(SystemExit, match=r"broken\.jpg"):
        command("eval", recipe="image", train=pictures, eval=pictures, **NOT_TEXT)


def test_a_timm_model(command, pictures):
    settings = NOT_TEXT | {"model": "test_vit", "image_size": 160, "pretrain_steps": 0, "steps": 2}
    loss = command("train", recipe="image", train=pictures, eval=pictures, **settings)["loss"]

    import timm

    with seeded(torch.device("cpu"), 0):
        model = timm.create_model("test_vit", num_classes=2).eval()
    files = sorted(pictures.glob("*/[0-9]*.PNG"))
    images = [ImageOps.fit(Image.open(file).convert("RGB"), (160, 160)) for file in files]
    x = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    labels = torch.tensor([file.parent.name == "down" for file in files]).long()
    in_float = torch.nn.functional.cross_entropy(model(x), labels).item()
    cast = torch.nn.functional.cross_entropy(qat.prepare(model, "mxfp4")(x), labels).item()
    assert (loss["float"], loss["direct_cast"]) == pytest.approx((in_float, cast), abs=1e-3)
    assert abs(cast - in_float) > 2e-3
    assert loss["qat"] != loss["direct_cast"]


def test_fashion_mnists_file_format(tmp_path):
    images = np.stack([stripes(label, np.random.default_rng(0)) for label in (0, 1, 1)])
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 0x803, 3, 20, 20) + images.tobytes())
        )
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, 3) + bytes([0, 1, 1]))
        )
    config = resolve(
        {"recipe": "image", "train": str(tmp_path), "eval": str(tmp_path), "image_size": 20}
    )
    batch = task_for(config).held_out_data.__getitems__([2, 0])
    assert batch["labels"].tolist() == [1, 0]
    assert_close(batch["images"][:, 1] * 255, torch.tensor(images[[2, 0]]).float())


def images_task(folder):
    return task_for(resolve({"recipe": "image", "train": str(folder), "eval": str(folder)}))


def draw(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(stripes(0, np.random.default_rng(0))).save(folder / name)


def names_in(data, folder):
    return [(str(path.relative_to(folder)), label) for path, label in data.files]


@pytest.mark.parametrize("held_out", ["val", "Test"])
def test_a_parent_of_splits_gives_each_flag_its_split(tmp_path, held_out):
    draw(tmp_path, "train/ant/0.png", "train/bee/0.png", f"{held_out}/bee/1.png")
    task = images_task(tmp_path)
    assert names_in(task.training_data, tmp_path) == [
        ("train/ant/0.png", 0),
        ("train/bee/0.png", 1),
    ]
    assert names_in(task.held_out_data, tmp_path) == [(f"{held_out}/bee/1.png", 1)]
    assert task.describe_data(task.training_data) == (
        f"2 images in {tmp_path / 'train'}, of 2 classes (ant, bee)"
    )


def test_hidden_folders_are_no_examples_and_a_train_may_be_a_class(tmp_path):
    draw(tmp_path, "bus/a/0.png", "train/0.png", "train/.thumbs/0.png", "bus/__MACOSX/0.png")
    (tmp_path / "bus/1.heif2").touch()
    task = images_task(tmp_path)
    assert names_in(task.training_data, tmp_path) == [("bus/a/0.png", 0), ("train/0.png", 1)]
    assert "1 file left out" in task.describe_data(task.training_data)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/0.png", "val/0.png"], "train must hold a folder of images for each"),
        (["a/train/0.png", "a/val/0.png", "b/train/0.png"], r"a holds splits \(train, val\)"),
        (["train/a/0.png", "train/b/0.png", "rest/a/0.png", "rest/b/0.png"], "and not classes"),
        (["a/0.png", "b/0.png", "c/.hidden/0.png"], "c is a class with no image"),
    ],
)
def test_a_layout_that_would_mislabel_is_refused(tmp_path, names, message):
    draw(tmp_path, *names)
    with pytest.raises(ValueError, match=message):
        len(images_task(tmp_path).held_out_data)


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png", "cut.bmp"])
def test_an_image_that_is_cut_short_is_named_before_training(tmp_path, name):
    draw(tmp_path, "a/0.png", f"b/{name}")
    (tmp_path / "b" / name).write_bytes((tmp_path / "b" / name).read_bytes()[:-60])
    with pytest.raises(ValueError, match=f"cannot read the image .*{name}"):
        len(images_task(tmp_path).training_data)


def test_wide_pixels_are_scaled_or_refused_and_never_clipped(tmp_path):
    draw(tmp_path, "a/0.png", "b/0.png")
    (tmp_path / "a/1.pgm").write_bytes(b"P5 2 2 65535 " + b"\x80\x00" * 4)
    assert images_task(tmp_path).training_data.__getitems__([1])["images"].unique() == 128 / 255
    Image.fromarray(np.full((2, 2), 0.5, np.float32)).save(tmp_path / "a/2.tiff")
    with pytest.raises(ValueError, match=r"2\.tiff: its 32-bit pixels"):
        len(images_task(tmp_path).training_data)
