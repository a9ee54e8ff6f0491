"""`flower-supernode`, made to answer at once during a run, and to exit when it gives up.

After an error in its loop it only logs, and its web server's thread keeps the process alive.
"""

import os
import traceback
from importlib.metadata import entry_points

from fedsim.deploy.flower_internals import poll_sooner

if __name__ == "__main__":
    try:
        poll_sooner()
        entry_points(group="console_scripts")["flower-supernode"].load()()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
