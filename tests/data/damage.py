"""A Hypothesis strategy for files that are nearly right."""

from hypothesis import strategies as st

_MARKS = [bytes([byte]) for byte in b'\0\xff\x7f\r\n\t "\\,;:[]{}()-09']


@st.composite
def damaged(draw, valid):
    """`valid`, with up to three stretches overwritten, removed, repeated or added to."""
    data = bytearray(valid)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        new = draw(
            st.sampled_from([b"", bytes(data[at : at + 9]), *_MARKS]) | st.binary(max_size=4)
        )
        data[at : at + draw(st.sampled_from([len(new), len(new), 0, 5, len(data)]))] = new
    return bytes(data)
