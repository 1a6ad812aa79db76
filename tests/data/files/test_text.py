import gzip
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.files.content import zstd
from jaxtrain.data.files.text import read_text
from jaxtrain.errors import ConfigError, DataError

ENGLISH = "She said “the café is naïve” — and the señor left.\nIt cost £5.\n"
CHINESE = "那天晚上下着大雨，我们坐在窗前说话。\n他想起了小时候的朋友，心里十分难过。\n"
TRADITIONAL = "那天晚上下著大雨，我們坐在窗前說話。\n他想起了小時候的朋友，心裡十分難過。\n"
JAPANESE = "その夜は雨が強く降っていた。\n私たちは窓のそばに座って、昔の友達の話をした。\n"
KOREAN = "그날 밤에는 비가 많이 내렸다.\n우리는 창가에 앉아서 옛 친구 이야기를 했다.\n"
FRENCH = "Ce soir-là, il pleuvait très fort.\nNous étions près de la fenêtre, le cœur léger.\n"
RUSSIAN = (
    "В тот вечер шёл сильный дождь, и мы долго сидели у окна.\n"
    "Он вспоминал старых друзей, которые давно уехали из города.\n"
    "Потом стало совсем темно, и никто больше не сказал ни слова.\n"
)
POLISH = "Tego wieczoru padał gęsty deszcz.\nSiedzieliśmy przy oknie, mówiąc o życiu.\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "小说 one.txt"

    def read_bytes(data, encoding="auto"):
        path.write_bytes(data)
        return "".join(read_text(path, encoding))

    return read_bytes


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    "codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "gb18030"]
)
def test_marks_and_line_ends_give_the_clean_text(read, codec, mark, newline):
    text = CHINESE + "𠮷😀\n"
    assert read((mark + text.replace("\n", newline)).encode(codec)) == text


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        ("gbk", CHINESE),
        ("gbk", TRADITIONAL),
        ("big5", TRADITIONAL),
        ("shift_jis", JAPANESE),
        ("euc_jp", JAPANESE),
        ("iso2022_jp", JAPANESE),
        ("euc_kr", KOREAN),
        ("cp1252", ENGLISH),
        ("cp1252", FRENCH),
        ("mac_roman", FRENCH),
        ("cp1250", POLISH),
        ("iso8859_2", POLISH),
        ("gbk", "你好"),
        ("cp950", TRADITIONAL + "約翰‧史密斯～\n"),
        ("cp1251", RUSSIAN),
        ("koi8_r", RUSSIAN),
        ("utf-16-le", ENGLISH),
        ("utf-16-be", RUSSIAN),
    ],
    ids=lambda value: value[:10],
)
def test_a_guessed_encoding_is_right_and_said_aloud(read, caplog, codec, text):
    assert read(text.encode(codec)) == text
    assert "a guess" in caplog.text


def test_legacy_bytes_are_found_after_much_ascii(read):
    text = "plain line\n" * 20_000 + CHINESE * 3000
    assert read(text.encode("gbk")) == text


@pytest.mark.parametrize(("codec", "text"), [("cp1252", '{"text": "café"}'), ("cp437", "Größe")])
def test_an_unclear_encoding_is_refused_until_it_is_named(read, codec, text):
    with pytest.raises(DataError, match="`encoding:`"):
        read(text.encode(codec))
    assert read(text.encode(codec), codec) == text


@pytest.mark.parametrize("encoding", ["auto", "utf-8"])
def test_a_bad_byte_in_utf8_is_reported_by_line(read, encoding):
    with pytest.raises(DataError, match=r"line 4001 .*`encoding:`"):
        read((CHINESE * 2000).encode() + b"a\xffb\n" + CHINESE.encode(), encoding)


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
def test_a_mark_overrules_the_named_encoding_and_a_bad_unit_is_found(read, codec):
    data = ("\ufeff" + CHINESE * 2000).encode(codec)
    assert read(data, "cp1252") == read(data[2:], "utf-16") == CHINESE * 2000
    with pytest.raises(DataError, match="line 4001 "):
        read(data + "\ud800ab".encode(codec, "surrogatepass"), "utf-16")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "gb18030"])
def test_a_sample_that_ends_inside_a_character_changes_nothing(read, monkeypatch, codec, mark):
    monkeypatch.setattr("jaxtrain.data.files.encoding._SAMPLE_BYTES", 4096)
    for padding in range(4):
        text = CHINESE * 40 + "a" * padding + "𠮷" * 600
        data = (mark + text).encode(codec)
        assert read(data) == read(data, codec.removesuffix("-le").removesuffix("-be")) == text


@pytest.mark.parametrize(
    "text", ["a +AGE- b", "~{ab~}", "a,b\n\x1a", '<meta charset="koi8-r"> café']
)
def test_utf8_that_resembles_another_encoding_is_not_altered(read, text):
    assert read(text.encode()) == text


@pytest.mark.parametrize("name", ["utf-9", "hex"])
def test_an_unknown_encoding_is_a_config_error(read, name):
    with pytest.raises(ConfigError, match=name):
        read(b"text", name)


@pytest.mark.parametrize("kind, compress", [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_a_compressed_file_is_read_and_its_damage_is_named(read, kind, compress):
    packed = compress(CHINESE.encode("gbk"))
    assert (read(packed), read(packed * 2)) == (CHINESE, CHINESE * 2)
    with pytest.raises(DataError, match=f"damaged {kind}"):
        read(packed[:-12])


def test_zstds_longest_window_is_read(read):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert read(packer.compress(CHINESE.encode()) + packer.flush()) == CHINESE


@pytest.mark.parametrize(
    "data",
    [random.Random(0).randbytes(4096), bytes(100), b"%PDF-1.4\n"],
    ids=["random", "zeros", "pdf"],
)
@pytest.mark.parametrize("encoding", ["auto", "latin-1"])
def test_binary_files_are_refused(read, data, encoding):
    with pytest.raises(DataError, match="binary"):
        read(data, encoding)


@pytest.mark.parametrize("stray", [b"\0", b"\xff"])
def test_a_stray_byte_in_ascii_is_reported_by_line(read, stray):
    with pytest.raises(DataError, match="line 20001"):
        read(b"text\n" * 20_000 + b"in the " + stray + b" end\n")


@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf"]) | st.just("\n")))
def test_utf8_is_never_altered(read, text):
    assert read(text.encode()) == text


@given(st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b\x08"]), st.binary(max_size=200))
def test_any_bytes_give_clean_text_or_a_data_error(read, mark, data):
    try:
        text = read(mark + data)
    except DataError as error:
        assert "小说 one.txt" in str(error)
    else:
        assert not set(text) & {"\0", "\r"}
