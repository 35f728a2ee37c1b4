import pytest

pytestmark = pytest.mark.extras
pytest.importorskip("triton")


def test_tritons_hash_is_kept_until_its_code_changes(tmp_path):
    from workers.backends.triton.compiler_key import kept_key

    (library := tmp_path / "libtriton.so").write_text("old")
    assert kept_key(lambda: "first", tmp_path) == "first"
    assert kept_key(lambda: "second", tmp_path) == "first"
    library.write_text("newer")
    assert kept_key(lambda: "third", tmp_path) == "third"
