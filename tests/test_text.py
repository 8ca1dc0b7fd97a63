"""Text files, their splits and their tokens; and perplexity, against its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tersa
from tersa.adapt.language import fetch_tokenizer
from tersa.data import text
from tersa.data.recall import NAMES, VALUES, planted
from tersa.data.text import Texts, encoder, read_corpus, read_pieces, read_tokens
from tersa.measure import perplexity

BYTES = fetch_tokenizer("bytes")
ENCODE = encoder(BYTES)
CLEAN = "Café, 猫 and 🙂.\n\nA second line.\n"


def read(file):
    return bytes(read_tokens([file], ENCODE).tolist()).decode()


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_a_byte_is_its_own_token(words):
    (ids,) = ENCODE([words])
    assert bytes(ids) == words.encode() and BYTES.decode(ids) == words


@pytest.mark.parametrize(
    "saved", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"), CLEAN.rstrip()]
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved.encode())
    assert read(tmp_path / "a.txt") == CLEAN


@given(st.text("ab é\n", max_size=200))
def test_pieces_are_short_and_lose_nothing(tmp_path_factory, words):
    (file := tmp_path_factory.getbasetemp() / "pieces.txt").write_text(words, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE", 8)
        pieces = list(read_pieces(file))
    assert "".join(pieces) == words and all(0 < len(piece) <= 24 for piece in pieces)


def test_pieces_are_cut_between_words(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 16)
    (tmp_path / "a.txt").write_text("seven words,  some of them\n long " * 9)
    _, *later = read_pieces(tmp_path / "a.txt")
    assert later and all(piece[0] == " " and piece[1].isalpha() for piece in later)


def test_a_limit_stops_the_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 64)
    (tmp_path / "a.txt").write_bytes(b"word " * 10_000 + b"\xff")
    assert len(read_tokens([tmp_path / "a.txt"], ENCODE, 100)) == 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b" \r\n\n", "holds no text"),
        ("café".encode("cp1252"), "not UTF-8"),
        ("text".encode("utf-16"), "not UTF-8"),
        ("text".encode("utf-16-le"), "UTF-16 or no text"),
    ],
)
def test_what_is_no_text_is_named(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(tersa.TersaError, match=f"a.txt.*{message}"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("names", [["train.txt", "val.txt", "test.txt"], ["Train/a.md", "valid/b/c.txt", "test/d.TXT"]])
def test_splits_go_by_the_names_of_files_or_folders(tmp_path, names):
    for name, letter in zip([*names, "README.md"], "tvxr", strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(letter * 40)
    corpus = read_corpus(Texts(tmp_path), ENCODE, 8, None)
    assert [chr(part[0]) for part in (corpus.train, corpus.validation, corpus.test)] == list("tvx")
    assert len(corpus.train) == 41 and corpus.held_out[0] == Texts(tmp_path).held_out()[0] == "test"
    assert "no split: 1" in corpus.notes[0]


def test_the_end_of_a_single_text_is_set_aside(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 950 + "b" * 49)
    corpus = read_corpus(Texts(tmp_path / "a.txt"), ENCODE, 8, None)
    assert (bytes(corpus.train.tolist()), bytes(corpus.validation.tolist())) == (b"a" * 950, b"b" * 49 + b"\n")


def test_losses_are_those_of_each_window_alone(monkeypatch):
    monkeypatch.setattr(perplexity, "LOGITS_AT_ONCE", 1)  # so that a window is read in parts
    model = tersa.create_model("tlinformer_tiny").eval()
    windows = perplexity.windows_of(np.random.default_rng(0).integers(256, size=500), 150)
    losses = perplexity.token_losses(model, windows, batch=2)
    expected = [model(ids := torch.tensor(window[None]), labels=ids).loss.item() for window in windows]
    assert [len(own) for own in losses] == [149, 149, 149, 49]
    assert [own.mean() for own in losses] == pytest.approx(expected, rel=1e-5)
    assert perplexity.perplexity(losses).value == pytest.approx(np.exp(np.concatenate(losses).mean()))
    assert [len(own) for own in perplexity.second_halves(losses)] == [75] * 3


@given(st.integers(2 * NAMES, 200), st.integers(0, 99))
def test_each_question_follows_the_key_that_answers_it(context, seed):
    tokens, answers, distances = planted(context, [seed])
    (questions,) = np.nonzero(distances)
    names, values = divmod(tokens[questions - distances[questions]] - VALUES - NAMES, VALUES)
    assert len(questions) == NAMES and distances.min() == 0
    assert (names == tokens[questions] - VALUES).all() and (values == answers[questions]).all()
