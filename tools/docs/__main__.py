"""Write docs/reference.md, and if asked the README's picture."""

import logging
from argparse import ArgumentParser

from tools.docs import ROOT, pictures, reference

parser = ArgumentParser(prog="python -m tools.docs", description=__doc__)
parser.add_argument("--pictures", action="store_true", help="also train the demo, and draw it")

logging.getLogger("flwr").setLevel(logging.ERROR)  # it remarks on FedProx's default

pages = {"docs/reference.md": reference.page()}
if parser.parse_args().pictures:
    pages["docs/demo.svg"] = pictures.demo()
for name, text in pages.items():
    (ROOT / name).write_text(text, encoding="utf-8")
    print(f"Wrote {name}.")
