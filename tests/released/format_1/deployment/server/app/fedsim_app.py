from pathlib import Path

from fedsim.deploy.apps import client_app, server_app

server = server_app(Path(__file__).parent)
client = client_app(Path(__file__).parent)
