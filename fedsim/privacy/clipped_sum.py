from fedsim.privacy.clipping import ClippedSum

__all__ = ["ClippedSum"]
