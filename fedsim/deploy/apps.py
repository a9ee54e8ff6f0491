"""The two Flower apps. Each imports only its own side, since a node starts a process a message."""

import logging
import signal
import traceback
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsim.deploy import protocol
from fedsim.deploy.flower_internals import RunStopped
from fedsim.deploy.notices import REFUSED, print_notices
from fedsim.errors import InputError, RunError
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)


def server_app(folder: Path) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        from fedsim.deploy.server.server_app import coordinate

        print_notices()
        for number in (signal.SIGINT, signal.SIGTERM):  # Flower's handlers would save nothing
            signal.signal(number, signal.default_int_handler)
        out, resume = str(context.run_config["out"]), context.run_config["resume"] is True
        try:
            if not out:
                raise InputError("""Name the run folder: --run-config "out='/path/to/run'".""")
            coordinate(folder, grid, Path(out).expanduser(), resume)
        except InputError as error:
            raise RunError(f"{REFUSED}{error}") from None
        except RunError as error:
            raise RunError(" ".join([str(error), *getattr(error, "__notes__", ())])) from error
        except (KeyboardInterrupt, RunStopped):
            raise RunError("The run was stopped.") from None

    return app


def client_app(folder: Path) -> ClientApp:
    def answer(message: Message, context: Context) -> Message:
        print_notices()
        try:
            from fedsim.deploy.site.client_app import respond

            return Message(respond(folder, message, context.node_config), reply_to=message)
        except protocol.Refusal as refusal:
            logger.warning("This site declines, as %s.", refusal)
            return Message(Error(protocol.DECLINED, str(refusal)), reply_to=message)
        except Exception as error:
            # Flower would send the exception's text to the server, and it may quote the data.
            logger.warning("This site failed: %s", describe_located(error))
            traceback.print_exc()
            return Message(Error(0, "it failed, and its own log says why"), reply_to=message)

    app = ClientApp()
    for register in (app.query("name"), app.query("join"), app.train(), app.evaluate()):
        register(answer)
    return app
