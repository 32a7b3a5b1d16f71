"""A script that plays a `main.py` in both seats under the official runner, on one core and without Verdax.

Its arguments are a workspace with the unpacked submission, and the options of `play_game` as JSON. The game
ends at the agent's first fault, which the official runner would turn into a silent pass or a bare status.
"""

import faulthandler
import gc
import json
import multiprocessing
import os
import reprlib
import secrets
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlencode

HOST = "127.0.0.1"
# In the workspace:
AGENT_DIRECTORY = "agent"
RESULT_FILE = "result.json"  # a `ValidationResult`
TURN_FILE = "turn.json"  # the step and the time limit of the latest turn
STACK_FILE = "stack.txt"  # written by `faulthandler` on a timeout or a crash

# Modules that Verdax or `jax.export` needs, but that a full install of kaggle-environments lacks.
BLOCKED_MODULES = (
    "verdax",
    "cma",
    "distrax",
    "flatbuffers",
    "jaxtyping",
    "msgspec",
    "tensorboardX",
    "tyro",
    "rfc3987_syntax",  # Jupyter's; jsonschema would spend most of the start-up on importing it
)
_ACTION_KEYS = ("farmer", "hands", "market")
_MAX_CAUSE_LENGTH = 500
_MAX_TURN_SECONDS = 1e6  # the watchdog overflows on an arbitrary `actTimeout`
_SERVER_EXIT_SECONDS = 10


class AgentMonitor:
    """Wraps the agents that the official runner builds in this process, and reports their first fault."""

    def __init__(self, workspace: Path, withheld_seconds: float, is_server: bool) -> None:
        """`withheld_seconds` of the official bank are unavailable. A server's actions must survive JSON."""
        self._workspace, self._withheld_seconds, self._is_server = workspace, withheld_seconds, is_server
        self._stack_file = (workspace / STACK_FILE).open("a")
        self._agent_module = import_module("kaggle_environments.agent")
        self._load_callable = self._agent_module.get_last_callable
        self._build_agent = self._agent_module.build_agent
        self.entry_point: str | None = None
        self.has_returned_action = False
        self.step = 0
        self.action: Any = None

    def install_hooks(self) -> None:
        """Intercept the runner's loading and calling of agents, and dump the stack on a crash."""
        faulthandler.enable(self._stack_file)
        vars(self._agent_module).update(get_last_callable=self._record_callable, build_agent=self._wrap_agent)

    def report_fault(self, cause: str, suspects_entry_point: bool = False) -> NoReturn:
        """End the process with `cause` as the game's error."""
        cause = " ".join(cause.replace(f"{self._workspace / AGENT_DIRECTORY}{os.sep}", "").split())
        if suspects_entry_point and self.entry_point not in (None, "agent"):
            cause += f". The runner calls the last callable that main.py names, which is `{self.entry_point}`"
        exit_with_result(self._workspace, {"error": f"the agent failed at step {self.step}: {cause}"})

    def _record_callable(self, *arguments: Any, **options: Any) -> Any:
        agent = self._load_callable(*arguments, **options)
        self.entry_point = getattr(agent, "__name__", type(agent).__name__)
        return agent

    def _wrap_agent(self, *arguments: Any) -> tuple[Callable[[Any, Any], Any], bool]:
        agent, _ = self._build_agent(*arguments)

        def play_turn(observation: Any, configuration: Any) -> Any:
            self.step = observation.step
            bank_seconds = observation.remainingOverageTime - self._withheld_seconds
            limit_seconds = min(max(configuration.actTimeout + bank_seconds, 1e-3), _MAX_TURN_SECONDS)
            (self._workspace / TURN_FILE).write_text(json.dumps([self.step, limit_seconds]))
            # The runner checks its limit only after a turn. The watchdog needs neither that nor the GIL.
            faulthandler.dump_traceback_later(limit_seconds, exit=True, file=self._stack_file)
            try:
                self.action = agent(observation, configuration)
            except BaseException as error:
                self.report_fault(self._describe_exception(error), suspects_entry_point=self.step == 0)
            faulthandler.cancel_dump_traceback_later()
            self._check_action(self.action)
            return {} if self.action is None else self.action  # the same pass, but not a failed request

        return play_turn, False

    def _check_action(self, action: Any) -> None:
        if action is None:  # a pass
            return
        if not isinstance(action, dict) or (action and action.keys().isdisjoint(_ACTION_KEYS)):
            cause = f"it returned {reprlib.repr(action)}, not a dict with any of {', '.join(_ACTION_KEYS)}"
            self.report_fault(cause, suspects_entry_point=True)
        self.has_returned_action = True
        if not self._is_server:
            return
        for key in _ACTION_KEYS:
            value = action.get(key)
            for item in [value, *value] if isinstance(value, list) and key != "farmer" else [value]:
                if isinstance(item, tuple) and item and list(item) != ["PASS"]:
                    self.report_fault(
                        f"its `{key}` holds the tuple {reprlib.repr(item)}, which is executed over HTTP "
                        "but ignored by env.run and Verdax. Use lists"
                    )

    def _describe_exception(self, error: BaseException) -> str:
        """Describe `error` with its innermost line in the submission."""
        is_load_error = isinstance(error, self._agent_module.InvalidArgument)
        if is_load_error and error.__context__:
            error = error.__context__  # the official loader replaces the exception
            if isinstance(error, IndexError) and len(traceback.extract_tb(error.__traceback__)) == 1:
                return "main.py defines nothing to call"
        directory = self._workspace / AGENT_DIRECTORY
        description = f"{type(error).__name__}: {error}"[:_MAX_CAUSE_LENGTH]
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if Path(frame.filename).is_relative_to(directory):
                description += f" ({frame.filename}, line {frame.lineno})"
                break
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            if package in BLOCKED_MODULES:
                description += f". Kaggle does not have {package}"
            elif not is_load_error and (
                (directory / f"{package}.py").exists() or (directory / package).exists()
            ):
                description += ". The submission's modules can be imported only while main.py loads"
        elif isinstance(error, FileNotFoundError) and error.filename and not Path(str(error.filename)).anchor:
            description += '. The runner does not enter its directory; use configuration["__raw_path__"]'
        return description


def play_game(
    workspace: Path, configuration: dict[str, Any], withheld_seconds: float, over_http: bool
) -> NoReturn:
    """Play the submission against itself under `configuration`, with a server per seat if `over_http`."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    env = _import_runner().make("kaggriculture", configuration)
    agents: list[Any] = [str(workspace / AGENT_DIRECTORY / "main.py")] * len(env.state)
    monitor = AgentMonitor(workspace, withheld_seconds, is_server=False)
    if over_http:
        agents = [_start_server(workspace, withheld_seconds, main_file) for main_file in agents]
    else:
        monitor.install_hooks()
    _exit_when_stdin_closes()
    step_environment = env.step

    # The runner keeps every step, and a garbage collection that scans those would count as the agent's time.
    def step_and_freeze(*arguments: Any) -> None:
        step_environment(*arguments)
        gc.collect()
        gc.freeze()

    env.step = step_and_freeze
    try:
        env.run(agents)
    except Exception as error:
        monitor.step = len(env.steps) - 1
        monitor.report_fault(
            f"the official runner raised {type(error).__name__}: {error}"[:_MAX_CAUSE_LENGTH]
        )
    played_steps = env.steps[1:]
    # A crashed agent can end as DONE, so look for a missing action.
    for step, seats in enumerate(played_steps):
        for seat in seats:
            if seat.action is None:
                monitor.step = step
                monitor.report_fault(f"the runner rejected its turn, with the status {seat.status}")
    if not over_http and not monitor.has_returned_action:
        monitor.report_fault("it returned None on every turn", suspects_entry_point=True)

    # The logs of the resets come first, and in each step the engine's log follows those of the seats.
    step_logs = [logs[: len(env.state)] for logs in env.logs[-len(played_steps) :]]
    turn_seconds = [max(log.get("duration", 0) for log in logs) for logs in step_logs]
    result = {
        "error": None,
        "jax": getattr(sys.modules.get("jax"), "__version__", None),
        "first_turn_seconds": turn_seconds[0],
        "later_turn_seconds": max(turn_seconds[1:], default=0),
        "money": [round(farm["money"]) for farm in env.state[0].observation.farms],
        "entry_point": monitor.entry_point,
    }
    exit_with_result(workspace, result)


def serve_agent(workspace: Path, withheld_seconds: float, token: str, port_pipe: Connection) -> None:
    """Serve the official `http_request` on a free port, which is sent to `port_pipe`.

    The official `http-server` runs any code that reaches its port, so this one answers only under `token`.
    """
    import flask
    from werkzeug.serving import make_server

    _import_runner()
    official = import_module("kaggle_environments.main")
    monitor = AgentMonitor(workspace, withheld_seconds, is_server=True)
    monitor.install_hooks()
    # Each request makes an environment, which costs more than a turn, but the agent keeps only the first.
    make_environment = official.make
    environments: list[Any] = []

    def get_environment(*arguments: Any, **options: Any) -> Any:
        if not environments:
            environments.append(make_environment(*arguments, **options))
        return environments[0]

    vars(official)["make"] = get_environment
    app = flask.Flask(__name__, static_folder=None)

    @app.post(f"/{token}")
    def handle_request() -> Any:
        response = official.http_request(flask.request)
        try:
            return app.make_response(response)
        except Exception as error:
            monitor.report_fault(
                f"its action cannot be serialised to JSON, so the turn would be a silent pass: {error}, "
                f"in {reprlib.repr(monitor.action)}"
            )

    # As officially, each turn runs in a new thread.
    server = make_server(HOST, 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port_pipe.send(server.server_port)
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)


def exit_with_result(workspace: Path, result: dict[str, Any]) -> NoReturn:
    """Write `result` unless another process has, and exit without waiting for the agent's threads."""
    with suppress(FileExistsError), (workspace / RESULT_FILE).open("xb") as file:
        file.write(json.dumps(result, ensure_ascii=False).encode(errors="replace"))
    os._exit(0)


def _import_runner() -> Any:
    sys.modules.update(dict.fromkeys(BLOCKED_MODULES))  # type: ignore[arg-type]  # None makes an import fail
    return import_module("kaggle_environments")


def _start_server(workspace: Path, withheld_seconds: float, main_file: str) -> Callable[[Any, Any], Any]:
    """Start a server for `main_file`, and return an agent that calls it through the official client."""
    token, (receiver, sender) = secrets.token_urlsafe(), multiprocessing.Pipe(duplex=False)
    server = multiprocessing.Process(target=serve_agent, args=(workspace, withheld_seconds, token, sender))
    server.start()
    sender.close()
    url = f"http://{HOST}:{receiver.recv()}/{token}?{urlencode({'agents[]': main_file})}"
    client = import_module("kaggle_environments.agent").UrlAgent(url, "kaggriculture")

    # Given the URLs themselves, the runner would call both seats at once, and they would share the core.
    def request_action(observation: Any, configuration: Any) -> Any:
        action = client(observation, configuration)
        if action is None:  # the request failed, so the server has ended
            server.join(_SERVER_EXIT_SECONDS)
            os._exit(1 if server.exitcode is None else server.exitcode)
        return action

    return request_action


def _exit_when_stdin_closes() -> None:
    """End the game if the validator dies. The agent gets an empty stdin."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def exit_with_validator() -> None:
        os.read(pipe, 1)
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=exit_with_validator, daemon=True).start()


if __name__ == "__main__":
    play_game(Path(sys.argv[1]), **json.loads(sys.argv[2]))
