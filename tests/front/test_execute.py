"""What `ctx_execute` and `ctx_execute_file` take, and how much they give back."""

import pytest
from support import handle, noisy_log

pytest_plugins = ["digest_fixtures"]


def test_output_stays_whole_up_to_8000_bytes(shared_server):
    assert "source=" not in shared_server.shell("seq 1800")  # 7,893 bytes
    assert "source=" in shared_server.shell("seq 1900")


def test_an_intent_gets_a_digest_of_smaller_output(shared_server):
    assert "source=" in shared_server.shell("seq 1300", intent="numbers")


def test_output_within_the_budget_stays_whole(shared_server):
    assert "source=" not in shared_server.shell("seq 3000", budget="20000")


def test_a_digest_fills_most_of_the_budget(shared_server):
    assert 9000 < len(shared_server.shell("seq 30000", budget=12000).encode()) <= 12000


def test_code_picks_one_record_of_a_large_json(shared_user, shared_server):
    records = [{"id": n, "name": f"customer {n}", "notes": "x" * 325} for n in range(20_000)]
    assert shared_user.write("big.json", records).stat().st_size > 7_400_000
    code = "import json; print(json.loads(FILE_CONTENT)[13000])"
    reply = shared_server.call("ctx_execute_file", path="big.json", language="py", code=code)
    assert "customer 13000" in reply
    assert len(reply) < 1000


def test_code_runs_over_a_stored_output(cat_digest, shared_server):
    source = handle(cat_digest(noisy_log()))
    code = "print(FILE_CONTENT.count('INFO'), len(open(file_path).readlines()))"
    assert shared_server.call("ctx_execute_file", path=source, language="python", code=code) == "exit 0\n2999 3000"


def test_a_file_wins_over_a_stored_output_of_its_name(cat_digest, shared_user, shared_server):
    source = handle(cat_digest(noisy_log()))
    shared_user.write(source, "a file wins\n")
    reply = shared_server.call("ctx_execute_file", path=source, language="shell", code='cat "$file_path"')
    assert reply.endswith("wins")


def test_a_path_that_is_neither_file_nor_stored_output_is_refused(shared_server):
    assert "no file" in shared_server.call("ctx_execute_file", path="out-9", language="shell", code="true", error=True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"language": "cobol", "code": "x"}, "Choose from: javascript"),
        ({"language": "shell"}, "needs `code`"),
        ({"language": "shell", "code": "x", "timeout": "soon"}, "`timeout` must be a number"),
        ({"language": "shell", "code": "x", "cwd": "nowhere"}, "nowhere does not exist"),
    ],
)
def test_bad_arguments_name_the_way_out(arguments, said, shared_server):
    assert said in shared_server.call("ctx_execute", error=True, wait_for_previous=True, **arguments)


@pytest.mark.parametrize("timeout", [-1, "soon", "nan", 1e300])
def test_a_timeout_that_is_no_time_is_refused(timeout, shared_server):
    assert "`timeout` must be a number, 0 or more" in shared_server.shell("true", timeout=timeout, error=True)
