"""Replacing a folder, also on a file system that cannot swap two in one step, such as NFS."""

import ctypes
import errno
import os
from types import SimpleNamespace

import pytest

from qat.utils import replacing


def replace(folder, text):
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / "file").write_text(text)


@pytest.fixture
def no_exchange(monkeypatch):
    def renameat2(*_):
        ctypes.set_errno(errno.EINVAL)
        return -1

    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: SimpleNamespace(renameat2=renameat2))


@pytest.mark.usefixtures("no_exchange")
def test_the_earlier_folder_is_replaced_or_else_put_back(tmp_path, monkeypatch):
    for text in ("first", "second"):
        replace(tmp_path / "out", text)
    assert [path.read_text() for path in tmp_path.glob("*/file")] == ["second"]

    def rename(source, target, rename=os.rename):
        if source.name.endswith(".partial"):
            raise OSError("the server went away")
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(OSError, match="went away"):
        replace(tmp_path / "out", "third")
    assert [(p.parent.name, p.read_text()) for p in tmp_path.glob("*/file")] == [("out", "second")]


def test_what_a_killed_writer_left_is_removed_but_not_a_live_writers_draft(tmp_path):
    for name in (".out[1].0123abcd.partial", ".other.0123abcd.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text("half")
    with replacing(tmp_path / "out[1]") as draft:
        draft.mkdir()
        (draft / "file").write_text("slower")
        replace(tmp_path / "out[1]", "faster")
    assert {path.name for path in tmp_path.iterdir()} == {"out[1]", ".other.0123abcd.partial"}
    assert (tmp_path / "out[1]/file").read_text() == "slower"
