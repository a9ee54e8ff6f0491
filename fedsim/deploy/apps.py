"""The two Flower apps. Each imports only its own side.

The ClientApp is for other people's SuperNodes. `fedsim deploy client` does not run it.
"""

import json
import signal
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsim.deploy import protocol
from fedsim.deploy.flower_internals import RunStopped, retry_objects_sooner
from fedsim.deploy.notices import REFUSED, print_notices
from fedsim.errors import InputError, RunError


def server_app(folder: Path) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        from fedsim.deploy.server.server_app import coordinate

        print_notices()
        retry_objects_sooner()
        for number in (signal.SIGINT, signal.SIGTERM):  # Flower's handlers would save nothing
            signal.signal(number, signal.default_int_handler)
        out, resume = str(context.run_config["out"]), context.run_config["resume"] is True
        try:
            if not out:
                raise InputError("""Name the run folder: --run-config "out='/path/to/run'".""")
            if question := context.run_config.get("question"):
                _ask(folder, grid, Path(out), **json.loads(str(question)))
            else:
                coordinate(folder, grid, Path(out).expanduser(), resume)
        except InputError as error:
            raise RunError(f"{REFUSED}{error}") from None
        except RunError as error:
            sentences = f"{str(error).rstrip('.')}.", *getattr(error, "__notes__", ())
            raise RunError(" ".join(sentences)) from error
        except (KeyboardInterrupt, RunStopped):
            raise RunError("The run was stopped.") from None

    return app


def _ask(
    app: Path, grid: Grid, out: Path, epsilon: float | None, only: list[str], run: str | None
) -> None:
    """In place of a run: `deploy evaluate` if one is named, and else `deploy describe`."""
    from fedsim.deploy.server import cohort, site_scores

    if run:
        site_scores.evaluate(app, grid, out, epsilon, only, Path(run))
    else:
        cohort.describe(app, grid, out, epsilon, only)


def client_app(folder: Path) -> ClientApp:
    def answer(message: Message, context: Context) -> Message:
        from fedsim.deploy.site.worker import Worker
        from fedsim.experiment.loader import anchored

        print_notices()
        if "fedsim-site" not in context.node_config:
            reason = "its node was started without fedsim-site"
            return Message(Error(protocol.DECLINED, reason), reply_to=message)
        site = Path(str(context.node_config["fedsim-site"]))
        data = anchored("data.source", context.node_config.get("fedsim-data"), site.resolve())
        return Worker(site, data).answer(message, folder)

    app = ClientApp()
    for name in protocol.QUERIES:
        app.query(name)(answer)
    app.train()(answer)
    app.evaluate()(answer)
    return app
