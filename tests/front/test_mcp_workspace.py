"""The server finds the project, and the folder that the agent is in."""

from config_file import configure


def answer_roots(server, request, folder):
    """Answers the server's `roots/list` with one folder."""
    server.send({"jsonrpc": "2.0", "id": request["id"], "result": {"roots": [{"uri": folder.as_uri()}]}})


def test_a_server_started_outside_any_project_says_so(user):
    assert "The host named no project" in user.serve(cwd=user.home).shell("pwd")


def test_a_variable_names_the_project(user):
    server = user.serve(cwd=user.home, CLAUDE_PROJECT_DIR=str(user.project))
    assert server.shell("pwd") == f"exit 0\n{user.project}"


def test_the_roots_stand_in_for_a_placeholder_that_the_host_left(user):
    server = user.serve("--project", "${workspaceFolder}", cwd=user.home)
    server.initialize(roots={})
    answer_roots(server, server.receive(), user.project)
    assert server.shell("pwd") == f"exit 0\n{user.project}"


def test_the_workspace_comes_from_the_roots_before_any_variable(user):
    server = user.serve(cwd=user.home, VSCODE_CWD=str(user.temp))
    server.initialize(name="Visual Studio Code", roots={})
    request = server.receive()
    key = server.start_call("ctx_execute", language="shell", code="pwd")
    answer_roots(server, request, user.project)
    assert server.text(key) == f"exit 0\n{user.project}"


def launched_in(folder, user):
    """A server whose variable names `folder`, and whose root is the project, which has settings of its own."""
    configure(user, f"[projects.'{user.project}']\ndisable = ['memory']\n")
    server = user.serve(cwd=user.home, VSCODE_CWD=str(folder))
    server.initialize(name="Visual Studio Code", roots={})
    answer_roots(server, server.receive(), user.project)
    return server


def test_the_root_wins_over_a_folder_inside_it(user):
    server = launched_in(user.write("src/a.txt", "").parent, user)
    assert server.shell("pwd") == f"exit 0\n{user.project}"


def test_a_root_with_settings_of_its_own_is_announced(user):
    server = launched_in(user.temp, user)
    assert server.shell("pwd") == f"exit 0\n{user.project}"
    assert [notice["method"] for notice in server.unclaimed] == ["notifications/tools/list_changed"]


def test_the_workspace_and_the_agents_folder_come_from_the_hooks(user):
    user.make_repository()
    user.write("src/inner/a.txt", "inner")
    user.write("top.txt", "top")
    server = user.serve(cwd=user.home, VSCODE_CWD=str(user.temp))
    user.env["CLAUDE_PROJECT_DIR"] = str(user.project)
    user.bash("cd src", cwd=str(user.project / "src"))
    assert server.shell("pwd") == f"exit 0\n{user.project}/src"
    assert server.shell("cat a.txt", cwd="inner").endswith("inner")
    over_a_file = server.call("ctx_execute_file", path="top.txt", language="shell", code='echo "$FILE_CONTENT"')
    assert over_a_file.endswith("top")


def test_code_follows_the_agent_into_an_added_folder(user, server):
    other = user.write("../other/a.txt", "").parent.resolve()
    user.env["CLAUDE_PROJECT_DIR"] = str(user.project)
    user.bash("cd ../other", cwd=str(other))
    assert server.call("ctx_execute_file", path="a.txt", language="shell", code="pwd") == f"exit 0\n{other}"
    assert server.shell("pwd") == f"exit 0\n{other}"
