"""The small project, "shop", in which the manual's examples run."""

from support import noisy_log

PRICES = '''"""Prices, as the checkout needs them."""


def in_cents(price):
    return int(price * 100)
'''
TESTS = """import unittest

from prices import in_cents


class Prices(unittest.TestCase):
    pass


def case(cents):
    return lambda self: self.assertEqual(in_cents(cents / 100), cents)


for cents in [*range(0, 15_000, 25), 1999]:
    setattr(Prices, f"test_{cents}_cents", case(cents))
"""
PAYMENTS = """# Payments

## Retries

A declined card is tried again three times, an hour apart.

## Refunds

A refund goes back to the card that paid, within five days.
"""
SHIPPING = """# Shipping

Parcels leave the warehouse on working days.
"""
WEB_PAGE = """<html><head><title>Payment API</title></head><body><nav><a href="/">Home</a></nav><main>
<h1>Payment API</h1><p>Every request needs an API key.</p>
<h2>Rate limits</h2><p>A client may send 100 requests a minute.</p>
<h2>Webhooks</h2><p>A webhook is signed with your secret.</p></main></body></html>
"""
LOG_SERVER = '''"""An MCP server whose one tool gives the whole log."""
import json
import sys

for line in sys.stdin:
    result = {"content": [{"type": "text", "text": open("server.log").read()}]}
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": result}), flush=True)
'''
DEV_SERVER = """import time

print("Ready for orders", flush=True)
time.sleep(120)
"""
ORDERS = [f"{7000 + n},{'refunded' if n % 125 == 7 else 'paid'},{500 + n * 37 % 9000}\n" for n in range(2000)]
FILES = {
    "pyproject.toml": '[project]\nname = "shop"\nrequires-python = ">=3.11"\n',
    "prices.py": PRICES,
    "test_prices.py": TESTS,
    "docs/payments.md": PAYMENTS,
    "docs/shipping.md": SHIPPING,
    "orders.csv": "id,status,cents\n" + "".join(ORDERS),
    "server.log": noisy_log(),
    "dev_server.py": DEV_SERVER,
    "log_server.py": LOG_SERVER,
}
MODULES = ("basket", "checkout", "coupons", "invoices", "orders", "payouts", "reports", "taxes")


def module(name, steps=620):
    """About 60 KB of source code, in which every line is different."""
    step = "def {0}_step_{1}(order):\n    return order.lines[{1}].cents + order.{0}_fee  # as the contract says\n"
    return "".join(step.format(name, number) for number in range(steps))
