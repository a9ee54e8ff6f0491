"""`flower-supernode`, made to exit when it gives up.

After an error in its loop it only logs, and its web server's thread keeps the process alive.
"""

import os
import traceback
from importlib.metadata import entry_points

if __name__ == "__main__":
    try:
        entry_points(group="console_scripts")["flower-supernode"].load()()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
