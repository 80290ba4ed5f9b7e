"""However a call or the server ends, no process and no temp file is left."""

import pytest
import stress
from support import COMMAND


@pytest.mark.parametrize("ending", stress.ENDINGS)
def test_nothing_is_left_behind(ending, user, server):
    stress.end_a_run(user, server, ending)
    if ending == "cancel":
        server.request("ping")
        assert not server.unclaimed
    elif ending != "timeout":
        assert server.process.wait(30) == 0


def test_it_ends_with_its_parent_though_its_input_stays_open(user):
    parent = user.serve(command=["sh", "-c", '"$@"; :', "sh", *COMMAND, "serve"])
    parent.start_call("ctx_execute", language="shell", code="echo $PPID > server; " + stress.FAMILY)
    pids = [*stress.started_family(user), (user.project / "server").read_text().strip()]
    parent.process.kill()
    stress.assert_nothing_is_left(user, pids)
