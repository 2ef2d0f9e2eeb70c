import pytest

from lit_rl.errors import LitRLError, import_extra


def test_a_missing_library_names_its_extra():
    assert import_extra("json", "data").loads("1") == 1
    with pytest.raises(LitRLError, match=r'needs no_such_library.*pip install "\.\[data\]"'):
        import_extra("no_such_library", "data")
