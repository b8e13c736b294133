import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache") / "lvm"
    monkeypatch.setenv("LVM_CACHE", str(folder))
    return folder
