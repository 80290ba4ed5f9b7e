"""A test suite with a bug on purpose, for the README's first command. pytest does not collect it."""

import unittest


def in_cents(price):
    return int(price * 100)


class Prices(unittest.TestCase):
    pass


def case(cents):
    return lambda self: self.assertEqual(in_cents(cents / 100), cents)


for cents in [*range(0, 15_000, 25), 1999]:
    setattr(Prices, f"test_{cents}_cents", case(cents))

if __name__ == "__main__":
    unittest.main()
