from fedsim.deploy.server.superlink import control

__all__ = ["control"]
