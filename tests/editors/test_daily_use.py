"""Two projects are open at once, each with its own variables. All rows here share those runs."""

import pytest

from tests.editors.clients import CLAUDE_CODE, CLIENTS, CODEX, COPILOT, GEMINI, OPENCODE
from tests.editors.machine import new_machine, probe

WORDY = ["first", "second", "third", "fourth"]
OF_THE_SHELL = ["VIRTUAL_ENV", "AWS_PROFILE", "SSH_AUTH_SOCK", "KUBECONFIG"]
# How each client hands a server one of the window's variables.
REFERENCES = {
    CLAUDE_CODE: {"env": {"GITHUB_TOKEN": "${GITHUB_TOKEN}"}},
    CODEX: {"env_vars": ["GITHUB_TOKEN", *OF_THE_SHELL]},
    GEMINI: {"env": {"GITHUB_TOKEN": "$GITHUB_TOKEN"}},
    OPENCODE: {"env": {"GITHUB_TOKEN": "{env:GITHUB_TOKEN}"}},
    COPILOT: {"env": {"GITHUB_TOKEN": "${WORK_TOKEN}"}},  # It keeps GITHUB_TOKEN to itself.
}
HEADLESS_ANSWERS = {CLAUDE_CODE: "cancel", CODEX: "cancel", COPILOT: "decline"}


def shell_of(machine, project):
    """The variables of a terminal in which that project's virtualenv is active."""
    tool = project / ".venv" / "bin" / "project-tool"
    tool.parent.mkdir(parents=True, exist_ok=True)
    tool.touch(0o755)
    return {
        "PATH": f"{tool.parent}:{machine.variables['PATH']}",
        "VIRTUAL_ENV": str(project / ".venv"),
        "AWS_PROFILE": f"profile-{project.name}",
        "SSH_AUTH_SOCK": str(project / "agent"),
        "KUBECONFIG": str(project / "cluster"),
        "GITHUB_TOKEN": f"token-{project.name}",
        "WORK_TOKEN": f"token-{project.name}",
    }


def look_around(window, name):
    return {
        "tools": window.tools,
        "own tools": window.tools_of("first"),
        "instructions": window.instructions,
        "shell": window.call("first", "whoami", text=" ".join(OF_THE_SHELL)),
        "token": window.call("github", "whoami", text="GITHUB_TOKEN"),
        "notes": window.call("second", "note", text=name),
        "question": window.call("first", "ask", text="Go on?"),
    }


def work_in_both(machine):
    with machine.open(machine.a, **shell_of(machine, machine.a)) as a:
        seen = {"a": look_around(a, "a")}
        with machine.open(machine.b, **shell_of(machine, machine.b)) as b:
            seen["b"] = look_around(b, "b")
        seen["a"]["notes"] = a.call("second", "note", text="a again")
    return seen


class Runs:
    def __init__(self, machine):
        self.client, self.projects = machine.client, {"a": machine.a, "b": machine.b}
        self.direct = work_in_both(machine)
        machine.move_to_the_hub()
        self.moved = work_in_both(machine)
        self.audited = machine.called_through_the_hub()

    def same(self, part):
        """What the model saw in each project, which must be the same both ways."""
        direct = {project: seen[part] for project, seen in self.direct.items()}
        for project, seen in self.moved.items():
            assert seen[part] == direct[project]
        return direct


@pytest.fixture(scope="module", params=CLIENTS, ids=str)
def runs(request, tmp_path_factory):
    client = request.param
    with new_machine(tmp_path_factory.mktemp("daily"), client) as machine:
        passed = {"env_vars": OF_THE_SHELL} if client is CODEX else {}
        for name in WORDY:
            machine.add(name, probe(name, 1800), **passed)
        machine.add("github", probe("github"), **REFERENCES[client])
        return Runs(machine)


def test_rules_that_allow_a_server_by_name_let_calls_through_the_hub(runs):
    assert set(runs.audited) >= {"first__whoami", "second__note", "github__whoami"}


def test_the_model_is_offered_the_same_tools(runs):
    for tools in runs.same("tools").values():
        drop = tools[runs.client.tool_name.format("fourth", "drop")]
        assert "Stands for something that a user forbids." in drop["description"]


def test_long_instructions_of_four_servers_arrive_whole(runs):
    for lines in runs.same("instructions").values():
        whole = [name for name in WORDY if any(f"xxx End of {name}." in line for line in lines)]
        assert whole == WORDY


def test_each_project_has_its_own_folder_virtualenv_and_variables(runs):
    for name, seen in runs.same("shell").items():
        project = runs.projects[name]
        assert f"cwd={project} client={runs.client.client_info} " in seen
        assert f"project-tool={project}/.venv/bin/project-tool " in seen
        assert f"VIRTUAL_ENV={project}/.venv AWS_PROFILE=profile-{name} " in seen
        agent = None if runs.client is GEMINI else project / "agent"  # It takes this for a secret.
        assert f"SSH_AUTH_SOCK={agent} KUBECONFIG={project}/cluster" in seen


def test_a_variable_that_the_entry_refers_to_has_the_value_of_its_window(runs):
    for name, seen in runs.same("token").items():
        assert f"GITHUB_TOKEN=token-{name}" in seen


def test_a_server_keeps_the_state_of_its_window_when_another_closes(runs):
    notes = runs.same("notes")

    assert "Notes: a, a again." in notes["a"]
    assert "Notes: b." in notes["b"]


def test_a_tool_that_asks_is_offered_only_to_a_client_that_can_be_asked(runs):
    answer = HEADLESS_ANSWERS.get(runs.client)
    tools, result = runs.same("own tools")["b"], runs.same("question")["b"]

    assert tools == [*["ask"] * bool(answer), "drop", "hold", "note", "whoami"]
    assert f"action={answer}" in result if answer else "action=" not in result
