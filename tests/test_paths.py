"""Paths as people write them, and folders as they have them."""

import os
import shutil
import stat

import pytest

import quiree
from checkpoints import FIXTURES, tiny_model, write_json
from quiree.runtime import bundle, files, hardware, outputs
from quiree.runtime.bundle import Bundle
from quiree.runtime.quantize import quantize_checkpoint


def write_bundle(destination):
    with bundle.writing(destination, Bundle(FIXTURES / "bundle-1", to_rebuild=True).manifest) as draft:
        (draft / "note").write_bytes(b"kept")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    home = tiny_model(tmp_path / "home" / "dense").parent
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("QUIREE_CACHE", "~/cache")
    quantize_checkpoint("~/dense", "~/small")
    write_bundle("~/bundle")
    files.remember(files.cache_folder("verdicts") / "a", b"pass")
    assert Bundle("~/bundle", to_rebuild=True).read("note") == b"kept"
    assert list(tmp_path.iterdir()) == [home]
    assert {path.name for path in home.iterdir()} == {"dense", "small", "bundle", "cache"}


@pytest.mark.parametrize("path", [None, 3, "a\0b"])
def test_what_is_not_a_path(path):
    for use in (quiree.load, write_bundle, lambda path: quantize_checkpoint(FIXTURES / "checkpoint-1", path)):
        with pytest.raises(quiree.ArgumentError, match="expected a path"):
            use(path)


def test_an_open_bundle_does_not_follow_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    opened = Bundle("model-1", to_rebuild=True)
    monkeypatch.chdir(tmp_path)
    assert opened.read("tokenizer.json") == (FIXTURES / "model-1" / "tokenizer.json").read_bytes()


def test_other_folders_are_not_called_damaged_bundles(tmp_path):
    write_json(tmp_path / "manifest.json", {"name": "a web page"})
    for folder, message in ((tmp_path, "did not write its"), (FIXTURES / "checkpoint-1", "compile it first")):
        with pytest.raises(quiree.BundleError, match=f"is not a bundle: .*{message}"):
            quiree.load(folder)


def test_a_private_output_stays_private(tmp_path):
    folder, file = tmp_path / "folder", tmp_path / "file"
    folder.mkdir(0o700)
    file.touch(0o600)
    write_bundle(folder)
    outputs.write_whole(file, b"new")
    assert [stat.S_IMODE(path.stat().st_mode) & 0o777 for path in (folder, file)] == [0o700, 0o600]


def test_a_mount_point_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path.resolve())
    bundle.check_destination(tmp_path / "inside")
    with pytest.raises(quiree.ArgumentError, match=r"is a mount point.*a folder inside it"):
        bundle.check_destination(tmp_path)


def test_an_install_that_lost_its_permissions(tmp_path, monkeypatch):
    shutil.copyfile(f"{hardware.libs.library_path}/iree-cpuinfo", tmp_path / "iree-cpuinfo")
    monkeypatch.setattr(hardware.libs, "library_path", str(tmp_path))
    with pytest.raises(quiree.TargetError, match="iree-cpuinfo must be able to run"):
        hardware.cpu_features.__wrapped__()
