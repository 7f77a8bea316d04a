import pytest
from hypothesis import given, strategies as st

from fewbits._runtime.sizes import format_size, parse_size


@given(st.integers(0, 2**62))
def test_a_size_reads_back_from_its_text(count):
    assert parse_size(format_size(count)) == pytest.approx(count, rel=0.006)


@pytest.mark.parametrize("text", ["", "lots", "-5MB", "1,5GB", "1e9", "5 x", "9" * 400 + ".0"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)
