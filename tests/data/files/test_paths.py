import pytest

from jaxtrain.data.files.listing import list_files
from jaxtrain.data.files.paths import find_files
from jaxtrain.errors import DataError


@pytest.fixture
def folder(tmp_path):
    for name in ("b/z.txt", "b/a/y.txt", "b.txt", "a.txt", ".git/x.txt", "b/.hidden"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "b/a/loop").symlink_to(tmp_path / "b")
    return tmp_path


def test_folders_are_walked_in_a_fixed_order_past_hidden_files_and_loops(folder):
    found = [path.relative_to(folder).as_posix() for path in find_files(str(folder))]
    assert found == ["a.txt", "b/a/y.txt", "b/z.txt", "b.txt"]
    assert list_files(folder).names == ["a.txt", "b.txt", "b/a/y.txt", "b/z.txt"]
    assert list_files(folder, without=[folder / "b/a"]).names == ["a.txt", "b.txt", "b/z.txt"]


@pytest.mark.parametrize("find", [list_files, find_files])
def test_a_broken_link_is_an_error(folder, find):
    (folder / "b/a/gone.txt").symlink_to(folder / "nowhere")
    with pytest.raises(DataError, match=r"cannot read .*gone\.txt"):
        find(folder)
