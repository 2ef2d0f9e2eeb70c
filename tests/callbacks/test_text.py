import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_rl.callbacks.episodes import token_pieces
from lit_rl.errors import printable


def byte_level():
    """As GPT-2's, with one token a byte."""
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def byte_fallback():
    """As Llama 2's, which drops the first token's space and spells unknown characters in bytes."""
    vocabulary = {token: i for i, token in enumerate(["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))])}
    core = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core)


BYTE_LEVEL, BYTE_FALLBACK = byte_level(), byte_fallback()


def test_printable_spells_out_controls_and_keeps_the_rest():
    assert printable("\x1b[2J\r\x9b\u202e\ud800") == r"\x1b[2J\r\x9b\u202e\ud800"
    assert printable("é\t猫\n👩‍🚀 \\x") == "é\t猫\n👩‍🚀 \\x"


def test_printable_leaves_no_control_character():
    shown = printable("".join(map(chr, range(0x10000))))
    assert {character for character in shown if unicodedata.category(character) in ("Cc", "Cs")} == {"\t", "\n"}


def test_a_character_goes_to_its_last_token():
    assert token_pieces(BYTE_LEVEL, BYTE_LEVEL.encode("a猫é")) == ["a", "", "", "猫", "", "é"]


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, BYTE_FALLBACK], ids=["byte_level", "byte_fallback"])
@given(text=st.text("ab .é猫🙂\n", max_size=12))
def test_pieces_join_to_the_whole_text(tokenizer, text):
    ids = tokenizer.encode(text)
    pieces = token_pieces(tokenizer, ids)
    assert len(pieces) == len(ids)
    assert "".join(pieces) == tokenizer.decode(ids)


@given(ids=st.lists(st.integers(0, 255), max_size=12))
def test_pieces_of_broken_bytes_join_to_the_whole_text(ids):
    assert "".join(token_pieces(BYTE_LEVEL, ids)) == BYTE_LEVEL.decode(ids)
