from fedsim.deploy.server.submitting import start

__all__ = ["start"]
