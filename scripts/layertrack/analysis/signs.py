from layertrack.evidence.names import Sign, signs_of

__all__ = ["Sign", "signs_of"]
