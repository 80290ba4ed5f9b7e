"""`Record`, the base of the module's plain data classes."""

import pytest

from context_mode import Fact

FACT = Fact("read", "a.py")


def test_records_with_the_same_fields_are_equal():
    assert FACT.but(key="") == FACT


def test_a_changed_copy_is_another_record():
    assert FACT.but(key="a") != FACT


def test_a_record_prints_its_fields():
    assert repr(FACT) == "Fact(kind='read', text='a.py', key='')"


@pytest.mark.parametrize(
    ("values", "named"),
    [(["read"], {}), (["read", "a"], {"kye": ""}), (["read", "a"], {"kind": ""}), ("abcd", {})],
    ids=["too few", "unknown", "twice", "too many"],
)
def test_a_record_takes_only_its_own_fields(values, named):
    with pytest.raises(TypeError):
        Fact(*values, **named)
